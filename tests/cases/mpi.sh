# shellcheck shell=bash
# Point-to-point and collective communication with checked payloads.
source "$SRC/tests/lib/mpi_tests.sh"

mpi_paths=ring_messages,send_messages,get_bytes

mpi_case both mpi/sizes mpi_tests -n 2 -- --expect $mpi_paths contact sizes
mpi_case both mpi/semantics mpi_tests -n 3 -- --expect $mpi_paths "${mpi_semantics[@]}"
mpi_case both mpi/hostile mpi_tests --hostile 1 -n 2 -- --effort light --expect $mpi_paths \
    "${mpi_everything[@]}"
mpi_case quick mpi/flow mpi_tests -n 2 -- --expect credit_stalls flow overlap exit.staggered
mpi_case quick mpi/flood mpi_tests -n 8 -- --expect credit_stalls flow.flood
mpi_case quick mpi/32-ranks mpi_tests -n 32 -- --effort light --expect connections \
    contact.rank_0 collectives.all_to_all
mpi_case both mpi/threads mpi_tests -n 2 -- --expect $mpi_paths threads
mpi_case quick mpi/counters mpi_tests -n 2 -- counters
test_case quick mpi/truncation mpi_tests -n 2 -- matching.rendezvous_truncation

# mpi_first_contacts 'TEST...' MPI_RUN-ARGS...: a job for each test, which makes the first contact.
mpi_first_contacts() {
    local test
    for test in $1; do mpi_tests "${@:2}" -- "$test"; done
}
mpi_contacts='contact.one_way contact.both_ways contact.everyone threads.exchange
    overlap.one overlap.blocking overlap.many overlap.large'
mpi_case quick mpi/first-contact-then-compute mpi_first_contacts 'overlap.blocking overlap.many' -n 2
for carrier in udcm pmix; do
    mpi_case full mpi/first-contact-$carrier mpi_first_contacts "$mpi_contacts" -n 4 \
        --mca btl_openib_cpc_include $carrier
done

for seed in 2 3 4; do
    mpi_case full mpi/hostile-$seed --timeout 400 mpi_tests --hostile $seed --timeout 380 -n 3 -- \
        --seed $seed threads "${mpi_everything[@]}"
done
mpi_case full mpi/full-effort --timeout 900 mpi_tests --timeout 880 -n 2 -- --effort full \
    "${mpi_everything[@]}"
mpi_case full mpi/collectives-32-ranks --timeout 400 mpi_tests --timeout 380 -n 32 -- \
    contact.everyone collectives exit.staggered
mpi_case full mpi/collectives-32-ranks-hostile --timeout 400 mpi_tests --hostile 5 --timeout 380 \
    -n 32 -- --effort light contact.everyone collectives
mpi_case full mpi/64-ranks-contact-one --timeout 400 mpi_tests --timeout 380 -n 64 -- contact.rank_0
mpi_case full mpi/long-flood mpi_tests -n 8 -- --seconds 10 --expect credit_stalls flow.flood
mpi_case full mpi/put-pipeline mpi_tests -n 2 --mca mpi_leave_pinned 0 \
    --mca btl_openib_min_rdma_pipeline_size 0 -- sizes buffers
mpi_case quick mpi/beside-shared-memory mpi_tests --shared-memory --nodes na:2,nb:2 -n 4 -- \
    --effort light --expect $mpi_paths contact sizes.ping_pong matching collectives

mpi_above_4_gib() {
    (($(awk '/^MemAvailable/ { print $2 }' /proc/meminfo) > 10 << 20)) || skip "needs 10 GiB of memory"
    mpi_tests -n 2 -- sizes.above_4_gib
}
mpi_case full mpi/above-4-gib mpi_above_4_gib

mpi_sessions() {
    need_series 5.0 6.0
    expect_output '^ok sessions' mpi_run -n 3 "$BUILD/tests/mpi/mpi_sessions"
}
mpi_case quick mpi/sessions mpi_sessions

# mpi_use_stub NAME: a copy of the installation, whose BTL stub is tests/common/other_build.cc's.
mpi_use_stub() {
    cp -a "$PREFIX" copy
    cp "$BUILD/tests/common/.libs/other_$1.so" "copy${COMPONENTS#"$PREFIX"}/mca_btl_openib.so"
    PATH=$PWD/copy/bin:$PATH
}

# mpi_guard_refuses NAME REGEX
mpi_guard_refuses() {
    mpi_use_stub "$1"
    expect_failure_once "was built for Open MPI .*, but this is Open MPI $OMPI_SERIES$2.* Build openib again" \
        mpi_run -n 2 "$BUILD/examples/pingpong"
    expect_count 0 'intact|Segmentation'
}
test_case quick mpi/guard-series mpi_guard_refuses series '\.[0-9]+, so'
test_case quick mpi/guard-debug mpi_guard_refuses debug '.* opal_object_t has'
test_case quick mpi/guard-cuda mpi_guard_refuses cuda '.* with(out)? CUDA'
test_case quick mpi/guard-field mpi_guard_refuses field '.* ompi_communicator_t has'

mpi_guard_writes_once() {
    mpi_use_stub debug
    expect_failure_once '^openib: .* was built for .* Build openib again' \
        mpi_run -n 1 "$SRC/tests/lib/line-per-write" "$BUILD/examples/pingpong"
}
test_case quick mpi/guard-writes-once mpi_guard_writes_once

mpi_guard_accepts() {
    mpi_use_stub release
    mpi_tests -n 2 -- --expect send_messages contact
}
test_case quick mpi/guard-other-release-fits mpi_guard_accepts

mpi_opencl() {
    [[ -x $BUILD/tests/mpi/mpi_opencl ]] || skip "needs the Debian package ocl-icd-opencl-dev"
    need_library libpocl.so.2 pocl-opencl-icd
    POCL_CACHE_DIR=$SCRATCH expect_output '^ok opencl' mpi_run -n 2 "$BUILD/tests/mpi/mpi_opencl"
}
mpi_case full mpi/opencl mpi_opencl

mpi_case quick mpi/profiler expect_output '^ok profiled' mpi_run -n 2 "$BUILD/tests/mpi/mpi_profiled"

# mpirun is told to leave the survivors running, so that only the transport can end the job.
mpi_peer_killed() {
    local keep_running=(--enable-recovery)
    [[ $OMPI_SERIES == 4.1 ]] || keep_running=(--runtime-options recoverable --mca btl_openib_wait_for_stopped 0)
    TEST_FLAGS=$SCRATCH capture mpi_run --timeout 90 "${keep_running[@]}" -n 2 \
        --mca btl_openib_reconnect_timeout 2 "$BUILD/tests/mpi/mpi_tests" "killed.$1"
    ((STATUS != 124)) || fail "the survivor hung"
    expect_count 1 '^openib: .*lost the connection .*rank 1'
    expect_count 0 '^FAILED'
}

# The launcher's fence in MPI_Finalize sometimes waits for the dead rank, over any transport.
mpi_peer_survived() {
    need_series 5.0 6.0
    TEST_FLAGS=$SCRATCH expect_success mpi_run --btl --with-ft ulfm -n 4 --mca async_mpi_finalize 1 \
        --mca btl_openib_reconnect_timeout 2 "$BUILD/tests/mpi/mpi_tests" "survive.$1"
    expect_count 1 '^ok survive'
}

for moment in before_contact receiving being_read; do
    tier=full
    [[ $moment == before_contact ]] && tier=quick
    mpi_case $tier mpi/peer-killed-${moment//_/-} mpi_peer_killed $moment
    test_case full mpi/peer-survived-${moment//_/-} mpi_peer_survived $moment
done

mpi_huge_pages() {
    guest huge-pages 8
    mpi_tests -n 2 -- buffers.huge_pages
    RDMAV_FORK_SAFE=1 mpi_tests -n 2 -- buffers.huge_pages
}
mpi_case full mpi/rxe-huge-pages --guest '' mpi_huge_pages
mpi_case full mpi/rxe-opencl --guest '' mpi_opencl
for backend in classic extended; do
    mpi_case full mpi/rxe-$backend --guest '' with_backend $backend mpi_tests -n 2 -- \
        contact sizes modes flow rma.fence atomics.fetch_add_64
done

for device in rxe siw; do
    one='' carriers='udcm rdmacm pmix'
    [[ $device == siw ]] && one='--device siw' carriers=rdmacm
    two="${one:+$one }--hosts 2"
    mpi_case both mpi/$device --guest "$one" mpi_tests -n 2 -- --expect send_messages,get_bytes \
        contact sizes.ping_pong modes overlap rma.fence atomics.fetch_add_64
    mpi_case full mpi/$device-everything --guest "$one" mpi_tests -n 2 -- threads \
        "${mpi_everything[@]}"
    mpi_case full mpi/$device-flood --guest "$one" mpi_tests -n 8 -- --seconds 10 flow.flood
    for carrier in $carriers; do
        mpi_case full "mpi/$device-first-contact-$carrier" --guest "$one" mpi_first_contacts \
            'contact.one_way threads.exchange overlap.many' -n 4 --mca btl_openib_cpc_include "$carrier"
    done
    mpi_case full mpi/$device-two-hosts --guest "$two" mpi_tests --nodes host1:1,host2:1 -n 2 -- \
        "${mpi_everything[@]}"
    mpi_case full mpi/$device-two-hosts-shared-memory --guest "$two" mpi_tests --shared-memory \
        --nodes host1:2,host2:2 -n 4 -- --expect send_messages,get_bytes contact collectives
done
