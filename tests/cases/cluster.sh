# shellcheck shell=bash
# What a full node meets: an adapter whose commands take time, and too few queue pairs for every peer.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

cluster_profiles=$SRC/contrib/softhca/profiles
cluster_long=(--timeout 1500)

# cluster_tests 'PROFILE-LINE...' MPI_RUN-ARGS... -- MPI_TESTS-ARGS...: lines are separated by ';'.
cluster_tests() {
    local lines
    IFS=';' read -ra lines <<<"$1"
    profile adapter '[device soft0]' "${lines[@]}"
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests --profile "$SCRATCH/adapter" "${@:2}"
}

# The name service.

cluster_few_look_ups() {
    need_series 4.1
    cluster_tests "$1" -n 6 --mca orte_pmix_server_max_reqs 32 -- crowd.once crowd.publish
}
mpi_case quick cluster/look-ups-rc-only cluster_few_look_ups 'ud = no'
test_case full cluster/look-ups-idle-iwarp cluster_few_look_ups \
    '[device irdma0];transport = iwarp;[port 1];gid.0 = link-local'
test_case full cluster/66-ranks-rc-only --alone mpi_tests --profile "$cluster_profiles/rc-only.ini" \
    -n 66 -- crowd.ring

cluster_ring_under() {
    SOFTHCA_FAULTS=$1 expect_success mpi_run -n 72 "$BUILD/tests/mpi/mpi_tests" crowd.ring
}
test_case full cluster/72-ranks-silent-port --alone cluster_ring_under 'port_silent after=20 ms=16000'
test_case full cluster/72-ranks-lost-handshakes --alone cluster_ring_under 'datagram_loss count=25'

# Slow is not dead.

mpi_case quick cluster/slow-adapter cluster_tests 'command_us = 5000' -n 12 \
    --mca btl_openib_reconnect_timeout 1 -- --expect-zero failovers crowd.once
mpi_case quick cluster/stopped-rank mpi_tests -n 2 --mca btl_openib_link_timeout 1 -- \
    --seconds 2 --expect-zero failovers crowd.stopped

# With no deadlines, a recovery or a goodbye that relied on one would hang.
cluster_without_deadlines() {
    local faults
    for faults in 'qp_error after=0 rank=1; qp_error after=1 rank=0' 'qp_error after=3 rank=0' \
        'lost_ack rate=10%'; do
        SOFTHCA_FAULTS=$faults expect_success mpi_run -n 2 --mca btl_openib_ib_timeout 8 \
            --mca btl_openib_link_timeout 0 --mca btl_openib_close_timeout 1000 \
            "$BUILD/tests/mpi/mpi_tests" crowd.ring
        grep -q 'recovered the connection' stderr || fail "$faults broke nothing"
    done
}
mpi_case quick cluster/faults-without-deadlines cluster_without_deadlines

# cluster_full_node MPI_RUN-ARGS...
cluster_full_node() {
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests "${cluster_long[@]}" --profile "$cluster_profiles/mlx5.ini" -n 128 "$@" -- \
        --expect-zero failovers crowd.once crowd.rounds
    (($(device_count rnrs) < 128 * 127 * 21 / 100)) || fail "$(device_count rnrs) sends found no receive"
}
mpi_case full cluster/128-ranks --alone "${cluster_long[@]}" cluster_full_node
mpi_case full cluster/128-ranks-without-datagrams --alone "${cluster_long[@]}" cluster_full_node \
    --mca btl_openib_use_datagrams 0

cluster_two_nodes() {
    export SOFTHCA_STATS=$SCRATCH/stats
    mpi_tests "${cluster_long[@]}" --profile "$cluster_profiles/mlx5.ini" -n 256 -- crowd.once
    (($(device_count created_qps) < 16 * 256)) || fail "$(device_count created_qps) queue pairs"
}
mpi_case full cluster/256-ranks --alone "${cluster_long[@]}" cluster_two_nodes

# Limits.

# cluster_memlock KIB RANKS
cluster_memlock() {
    local unprivileged=()
    ((EUID != 0)) || unprivileged=(setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock)
    profile pinning '[device soft0]' 'memlock_binds_root = yes' 'queue_memory = mlx5' 'max_inline = 828'
    expect_output '^ok crowd' mpi_run --profile "$SCRATCH/pinning" -n "$2" \
        prlimit "--memlock=$(($1 << 10))" "${unprivileged[@]}" "$BUILD/tests/mpi/mpi_tests" \
        --effort light crowd.rounds
}
mpi_case quick cluster/memlock-1m cluster_memlock 1024 8
mpi_case full cluster/memlock-8m cluster_memlock 8192 36
mpi_case quick cluster/regions-all-pending cluster_tests 'transport = iwarp;max_mr = 300' -n 3 -- \
    crowd.pending

cluster_two_links=(--mca btl_openib_max_links 2)
mpi_case both cluster/two-links mpi_tests -n 5 "${cluster_two_links[@]}" -- --effort light \
    --expect datagram_messages "${mpi_everything[@]}"
mpi_case quick cluster/two-links-iwarp cluster_tests 'transport = iwarp' -n 4 "${cluster_two_links[@]}" \
    -- --effort light --expect parkings contact collectives rma.fence
mpi_case quick cluster/two-links-stopped-rank cluster_tests 'transport = iwarp' -n 4 \
    "${cluster_two_links[@]}" --mca btl_openib_link_timeout 2 -- crowd.past_stopped
for device in '' '--device siw'; do
    mpi_case full "cluster/two-links-$([[ $device ]] && echo siw || echo rxe)" --guest "$device" \
        --timeout 1500 mpi_tests "${cluster_long[@]}" -n 4 "${cluster_two_links[@]}" -- \
        threads rma atomics "${mpi_everything[@]}"
done

# cluster_twelve_each TRANSPORT TEST...: the adapter has twelve queue pairs for each of 128 ranks.
cluster_twelve_each() {
    cluster_tests "transport = $1;max_qp = 1536;adapter_qps = 1536" "${cluster_long[@]}" -n 128 -- \
        --effort light "${@:2}"
}

cluster_hpcc() {
    profile scarce '[device soft0]' "transport = $1" 'max_qp = 1536' 'adapter_qps = 1536'
    apps_hpcc_input 1000 8 16
    OPENBLAS_NUM_THREADS=1 expect_silent mpi_run --timeout 3500 --profile "$SCRATCH/scarce" -n 128 hpcc
    apps_hpcc_verdict 128
}

for transport in infiniband iwarp; do
    # A rendezvous with a peer on datagrams is copied, which needs its sender inside MPI.
    cluster_all=("${mpi_everything[@]}")
    [[ $transport == iwarp ]] ||
        cluster_all=(contact sizes "${mpi_semantics[@]}" flow overlap.{one,few,blocking} exit.staggered)
    mpi_case full cluster/twelve-each-$transport-sizes --alone "${cluster_long[@]}" \
        cluster_twelve_each $transport crowd.sizes
    mpi_case full cluster/twelve-each-$transport-tests --alone "${cluster_long[@]}" \
        cluster_twelve_each $transport "${cluster_all[@]}"
    mpi_case full cluster/twelve-each-$transport-hpcc --alone --timeout 3600 cluster_hpcc $transport
done
