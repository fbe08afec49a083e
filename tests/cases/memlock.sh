# shellcheck shell=bash
# Running on the little memory that may be registered.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

memlock_traffic=(contact sizes.ping_pong sizes.unexpected collectives.all_to_all flow.flood_both_ways)

# memlock_limited KIB COMMAND...: softhca applies the limit to root too, which the engine cannot know.
memlock_limited() {
    need_softhca
    local unprivileged=()
    ((EUID != 0)) || unprivileged=(setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock)
    profile limited '[device soft0]' 'memlock_binds_root = yes' "${@:3}"
    mpi_run --profile "$SCRATCH/limited" -n "$2" prlimit "--memlock=$1" "${unprivileged[@]}" \
        "$BUILD/tests/mpi/mpi_tests" "${memlock_traffic[@]}"
}

memlock_small() {
    expect_output '^ok flow' memlock_limited $((8 << 20)) 4
    expect_output '^ok flow' memlock_limited $((256 << 10)) 3
    expect_output '^ok flow' memlock_limited $((64 << 10)):$((4 << 20)) 2
    expect_output '^ok flow' memlock_limited $((8 << 20)) 4 'transport = iwarp'
}
mpi_case quick memlock/small memlock_small

memlock_refusal='^openib: .*limit is 64 KiB.*needs at least 256 KiB.*LimitMEMLOCK'
mpi_case quick memlock/too-small expect_failure_once "$memlock_refusal" memlock_limited $((64 << 10)) 2

memlock_receiver_is_capped() {
    profile free '[device soft0]'
    profile capped '[device soft0]' "$1"
    expect_output '^ok flow' with_profiles free capped -- -- --effort normal \
        --expect "$2" "${memlock_traffic[@]}"
}
mpi_case quick memlock/capped-bytes memlock_receiver_is_capped 'max_registered_bytes = 1M' \
    registration_failures,cache_evictions
mpi_case quick memlock/capped-regions memlock_receiver_is_capped 'max_mr = 10' cache_evictions

memlock_unprivileged() {
    mpi_tests --user 8192 -n 4 -- "${memlock_traffic[@]}" rma.fence
    mpi_tests --user 64:8192 -n 2 -- "${memlock_traffic[@]}"
    expect_failure_once "$memlock_refusal" mpi_run --user 64 -n 2 "$BUILD/examples/pingpong"
}
mpi_case full memlock/rxe --guest '' memlock_unprivileged
mpi_case full memlock/siw --guest '--device siw' memlock_unprivileged
