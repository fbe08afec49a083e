# shellcheck shell=bash
# Sites' scripts and files use the names in released-names.txt, so none may go. Each function prints
# the names of one kind that this build has.
source "$SRC/tests/lib/watched.sh"

released_parameter() {
    export_component_path
    local kind
    for kind in btl mtl osc; do
        env "OMPI_MCA_$kind=openib" ompi_info --parsable --param $kind openib --level 9 |
            sed -n "s/^mca:$kind:openib:param:\([a-z_]*\):.*/\1/p"
    done
}

released_file() {
    find "$PREFIX" ! -type d -printf '%P\n'
}

released_flag() {
    local command
    for command in openib_run openib_info openib_perftest openib_top; do
        "$command" --help | grep -Eo -- '(^|[ ,[])--?[a-z][a-z_-]*' | sed -E "s/^[ ,[]?/$command /"
    done
}

released_variable() {
    grep -Eaoh 'SOFTHCA_[A-Z]+|(NO|FORCE)_COLOR' "$COMPONENTS/libsofthca.so" \
        "$PREFIX/bin/openib_perftest"
}

released_symbol() {
    local library
    for library in "$COMPONENTS"/*.so "$PREFIX"/lib/*.so; do
        nm -D --defined-only "$library" | awk -v file="${library##*/}" '$2 != "A" { print file, $3 }'
    done
}

released_mpi_t() {
    mpi_run -n 2 "$BUILD/tests/mpi/mpi_tests" --counters contact.one_way |
        sed -n 's/^counter \([a-z_]*\) .*/btl_openib_\1/p'
}

# released_keys LABEL: those of the JSON on standard input.
released_keys() {
    jq -r --arg what "$1" 'paths | map(strings) | $what + " " + join(".")'
}

released_json() {
    need_softhca
    need_command jq jq
    local brief=(--json --sizes 8 --depths 200 --seconds 0.002)
    local profiles=$PREFIX/share/openib/profiles
    SOFTHCA_PROFILE=$profiles/two-rail.ini on_device openib_info --json | released_keys openib_info
    SOFTHCA_PROFILE=$profiles/mlx4-port2.ini on_device openib_info --json | released_keys openib_info
    SOFTHCA_STATS=$PWD/stats mpi_run -n 2 openib_perftest "${brief[@]}" \
        --tests latency,bandwidth,rate,one-sided,matching,thread-rate | released_keys openib_perftest
    released_keys softhca <stats
    mpi_run -n 2 openib_perftest --json --seconds 0.002 --pairs --per-rank |
        released_keys openib_perftest--pairs
    released_operator_json
}

released_operator_json() {
    SOFTHCA_FAULTS='qp_error after=40 rank=0' watched_start 2 --mca btl_openib_summary json \
        --mca btl_openib_health_file events -- chat 64
    eventually watched_shows '.hosts[0].ranks[0] | .health.recovery == 1 and .peers[0].links != []'
    watched_succeeds
    released_keys openib_top <top.json
    released_keys health <events
    grep '^{' stderr | released_keys summary
}

# released_names_stay KIND
released_names_stay() {
    sed -n "s/^$1 //p" "$SRC/tests/cases/released-names.txt" | sort >released
    "released_$1" >printed
    sort -u printed >present
    [[ -s released ]] || fail "no released name is of the kind $1"
    expect_equal '' "$(comm -23 released present)"
}
for kind in parameter file flag variable symbol mpi_t json; do
    test_case quick "released/$kind" released_names_stay $kind
done
