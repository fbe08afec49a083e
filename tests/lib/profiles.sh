# shellcheck shell=bash
# Describes softhca's devices from within a case.

# profile FILE LINE...: writes a profile into the case's folder.
profile() {
    need_softhca
    printf '%s\n' 'version = 1' "${@:2}" >"$SCRATCH/$1"
}

# with_profiles FILE... -- MPI_RUN-ARGS... -- MPI_TESTS-ARGS...: one rank for each profile.
with_profiles() {
    local files=() launch=()
    while [[ $1 != -- ]]; do files+=("$1") && shift; done
    shift
    while [[ $1 != -- ]]; do launch+=("$1") && shift; done
    mpi_run "${launch[@]}" -n ${#files[@]} "$SRC/tests/lib/by-rank" "SOFTHCA_PROFILE=${files[*]}" \
        "$BUILD/tests/mpi/mpi_tests" --effort light "${@:2}"
}

# device_count COUNTER [DEVICE]: the sum over all processes in the file that SOFTHCA_STATS names.
device_count() {
    local scope='"scope":"process"'
    [[ -z ${2-} ]] || scope="\"device\":\"$2\""
    grep -F "$scope" "$SOFTHCA_STATS" | grep -Eo "\"$1\":[0-9]+" |
        awk -F : '{ sum += $2 } END { print sum + 0 }'
}
