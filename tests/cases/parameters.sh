# shellcheck shell=bash disable=SC2016 # Markdown's backquotes
# The parameters: the manual, the stock component's names, and malformed values.
source "$SRC/tests/lib/mpi_tests.sh"

parameters_page=$SRC/docs/parameters.md
parameters_of_stock=$SRC/tests/cases/stock-parameters.conf
# The stock component's synonyms, and its parameters that are read-only or have no default.
parameters_other_stock_names=(
    atomic_flags
    cpc_exclude cpc_include device_param_files have_cuda_gdr have_driver_gdr have_fork_support
    hca_param_files ib_cq_size ib_max_inline_data ib_mtu ib_pkey_val ib_psn if_exclude if_include
    ipaddr_exclude ipaddr_include mpool_hints mtu warn_no_hca_params_found
)

# The names in the first column of the tables on standard input.
parameters_in_tables() {
    grep '^| `' | cut -d '|' -f 2 | grep -o '`[a-z_]*`' | tr -d '`' | sort -u
}

parameters_registered() {
    export_component_path
    OMPI_MCA_btl=openib ompi_info --parsable --all |
        sed -n 's/^mca:[a-z]*:openib:param:\(btl_openib_\)\?\([a-z_]*\):.*/\2/p' | sort -u
}

parameters_page_is_current() {
    "$BUILD/docs/parameter_tables" <"$parameters_page" >current
    diff "$parameters_page" current ||
        fail "docs/parameters.md is out of date; run: make parameters-page"
}
test_case quick parameters/page-is-current parameters_page_is_current

parameters_page_is_complete() {
    # Open MPI 5.0 gives every BTL this one, for GPUs.
    parameters_registered | grep -vx accelerator_max_send_size >registered
    parameters_in_tables <"$parameters_page" | diff - registered ||
        fail "the manual (<) and Open MPI (>) know different parameters"
}
test_case quick parameters/page-is-complete parameters_page_is_complete

parameters_stock_job() {
    parameters_registered >registered
    sed -n 's/^btl_openib_\([a-z_]*\) =.*/\1/p' "$parameters_of_stock" >stock
    printf '%s\n' "${parameters_other_stock_names[@]}" >>stock
    expect_equal '' "$(sort stock | comm -23 - registered)"
    need_softhca
    OMPI_MCA_mca_base_param_files=$parameters_of_stock expect_output '^ok ' mpi_run -n 2 \
        "$BUILD/tests/mpi/mpi_tests" --effort light --expect ring_messages,get_bytes contact sizes
}
mpi_case both parameters/stock-job parameters_stock_job

parameters_malformed_values() {
    local name names
    # Any text may be the name of a file.
    names=$(sed -n '/^<!--/,/^## Accepted without effect/p' "$parameters_page" | parameters_in_tables |
        grep -Ev "_files?$")
    for name in $names; do
        [[ $name == *_openib_* ]] || name=btl_openib_$name
        expect_failure_once '^openib_info: [a-z]{3}_openib_.*"4:x/\?"' \
            on_device env "OMPI_MCA_$name=4:x/?" openib_info
        [[ $name == btl_openib_ib_* ]] || expect_count 1 "$name"
    done
}
test_case quick parameters/malformed-values parameters_malformed_values

# parameters_refused NAME VALUE REGEX: the job ends at once, and says why once.
parameters_refused() {
    expect_failure_once "btl_openib_$1.*$3" \
        mpi_run --mca "btl_openib_$1" "$2" -n 4 "$BUILD/examples/pingpong"
    expect_count 0 'intact|Segmentation'
}
test_case quick parameters/refused-number parameters_refused cq_size 4x '"4x".*whole number'
test_case quick parameters/refused-field parameters_refused receive_queues S,big,8 big
test_case full parameters/refused-mtu parameters_refused mtu 1500 '"1500"'

# As an editor on Windows leaves it.
parameters_typed_file() {
    printf '%s\r\n' '# site settings' 'btl_openib_use_eager_rdma = OFF   # for now' \
        'btl_openib_ib_mtu = "2 KiB"' 'btl_openib_cpc_include = UDCM , rdmacm,' \
        'btl_openib_summary = Yes' >typed.conf
    OMPI_MCA_mca_base_param_files=$PWD/typed.conf expect_success \
        mpi_run -n 2 "$BUILD/tests/mpi/mpi_tests" --effort light --expect send_messages sizes.ping_pong
    expect_count 2 '^openib: .*rank [01]: ports:'
    expect_count 0 'btl_openib_.* is "'
}
test_case quick parameters/typed-file parameters_typed_file

# A slip that is added to the file between two windows shows whether the second has read it.
parameters_file_is_read_once() {
    echo 'osc_openib_prioritty = 1' >site.conf
    OMPI_MCA_mca_base_param_files=$PWD/site.conf watched_start 2 --nodes na:1,nb:1 -- windows
    echo 'btl_openib_max_linkss = 8' >>site.conf
    watched_succeeds
    expect_count 2 'osc_openib_prioritty.* is not a parameter'
    expect_count 0 max_linkss
}
test_case quick parameters/file-is-read-once parameters_file_is_read_once

parameters_slip_in_another_layer() {
    expect_success mpi_run --btl --mca mtl_openib_shortcut 0 -n 2 "$BUILD/examples/pingpong"
    expect_count 1 '"mtl_openib_shortcut" is not a parameter.*Did you mean mtl_openib_shortcuts'
}
test_case quick parameters/slip-in-another-layer parameters_slip_in_another_layer

# parameters_reads EXPECTATION MPI_RUN-ARGS...: whether the MTL's large messages are read by RDMA.
parameters_reads() {
    mpi_tests -n 2 "${@:2}" -- --effort light "$1" get_bytes sizes.ping_pong
}

parameters_eager_limit() {
    need_large_registrations
    parameters_reads --expect-zero --mca btl_openib_eager_limit 16m
    parameters_reads --expect-zero --mca btl_openib_eager_limit 16m --mca btl self --mca mtl openib
    parameters_reads --expect --mca btl_openib_eager_limit 16m --mca mtl_openib_eager_limit 4k
}
test_case quick parameters/eager-limit parameters_eager_limit
test_case quick parameters/flags-without-get parameters_reads --expect-zero --mca btl_openib_flags send
