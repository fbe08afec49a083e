# shellcheck shell=bash disable=SC2317 # functions called by name
# The summary, openib_perftest and openib_top name what carries a job.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/watched.sh"

# transport_is 'LAYER PML MTL OTHER-BTLS' DESCRIPTION HINT MPI_RUN-ARGS...: of three ranks, in the
# summary and in openib_perftest. Each is a regular expression.
transport_is() {
    need_command jq jq
    expect_success mpi_run --mca btl_openib_summary json -n 3 "${@:4}" \
        openib_perftest --json --tests latency --sizes 8 --seconds 0.002
    grep -h '^{' stdout stderr | jq -r 'select((.rank // 0) == 0) | .transport |
        "\(.layer) \(.pml) \(.mtl) \(.other_btls)|\(.description)|\(.hint)"' >named
    cat named >&9
    expect_equal 3 "$(grep -Ec "^$1\|$2\|$3\$" named)"
}

transport_two_hosts() { transport_is "$@" --nodes na:2,nb:1; }

transport_mtl() {
    transport_two_hosts 'mtl cm openib (vader|sm)' 'openib MTL, and (vader|sm) within the host' '' \
        --shared-memory "$@"
}
test_case quick transport/mtl transport_mtl
test_case full transport/mtl-monitored transport_mtl --mca pml_monitoring_enable 1

transport_mtl_without_shared_memory() {
    transport_is 'mtl cm openib ' 'openib MTL' '.* adapter.*; set mtl_openib_shared_memory to 1' \
        --shared-memory --mca mtl_openib_shared_memory 0
}
test_case full transport/mtl-without-shared-memory transport_mtl_without_shared_memory

# TCP is selected, and carries no peer.
transport_btl() {
    transport_two_hosts 'btl ob1  ' 'openib BTL' '.* adapter.*; add (vader|sm) to btl' \
        --mca btl openib,self,tcp "$@"
}
test_case quick transport/btl transport_btl
test_case full transport/btl-monitored transport_btl --mca pml_monitoring_enable 1

transport_btl_and_tcp() {
    need_softhca
    printf '%s\n' 'version = 1' '[device soft0]' '[port 1]' >up.ini
    echo 'state = down' | cat up.ini - >down.ini
    OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_btl_openib_close_timeout=1 expect_success mpi_run -n 3 \
        --mca btl openib,self,tcp --mca btl_openib_summary 1 "$SRC/tests/lib/by-rank" \
        'SOFTHCA_PROFILE=up.ini up.ini down.ini' openib_perftest --tests latency --sizes 8 --seconds 0.002
    expect_count 2 '^(Transport|openib: .* rank 0: transport): openib BTL, and tcp to some peers$'
}
test_case full transport/btl-and-tcp transport_btl_and_tcp

transport_tcp() {
    expect_output '^Transport: pml ob1, btl tcp \(NOT openib\)$' over_tcp mpi_run -n 2 \
        --mca pml_monitoring_enable 1 openib_perftest --tests latency --sizes 8 --seconds 0.002
}
test_case quick transport/tcp transport_tcp

transport_ucx() {
    ompi_info --parsable | grep '^mca:pml:ucx:' >/dev/null || skip "needs an Open MPI with UCX"
    local ucx=(--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any)
    export UCX_TLS=self,sm
    expect_success mpi_run -n 2 "${ucx[@]}" openib_perftest --tests latency --sizes 8 --seconds 0.002
    expect_count 1 '^Transport: pml ucx \(NOT openib\)$'
    # Later series start no BTL under UCX, so there is no engine, and no summary.
    [[ $OMPI_SERIES != 4.1 ]] ||
        transport_is 'other ucx  ' 'pml ucx' 'openib carried no messages; .*' "${ucx[@]}"
}
test_case full transport/ucx transport_ucx

transport_in_top() {
    watched_start 2 --shared-memory --mca btl_openib_summary total -- late
    expect_success watched_shows 'all(.hosts[0].ranks[].transport; .layer == "mtl" and .hint == "")'
    expect_output '^Transport: openib MTL, and (vader|sm) within the host$' watched_top --once
    expect_output '^openib_transport_info\{.*rank="1",layer="mtl",pml="cm",mtl="openib",.*\} 1$' \
        watched_top --prometheus
    watched_succeeds
    expect_count 1 '^openib: .*: all 2 ranks: transport: openib MTL, and (vader|sm) within the host$'
}
test_case quick transport/top transport_in_top
