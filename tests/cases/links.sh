# shellcheck shell=bash
# Links that fail under checked traffic. Peers that die are in mpi.sh.
source "$SRC/tests/lib/mpi_tests.sh"

links_recovered='^openib: .*: recovered the connection between rank .*No data was lost'
links_health='^openib: [^ ]*: (link health, |[0-9T:.+-]+: (recovered |the link |the rail |port ))'
links_striped=(--mca btl_openib_stripe_threshold 32k)
# The adapter gives up in 8 ms, and the engine's own waits shrink with the link timeout.
links_hasty=(--mca btl_openib_ib_timeout 8 --mca btl_openib_link_timeout 1)

# links_traffic MPI_RUN-ARGS... -- MPI_TESTS-ARGS...: in guests, or else on two pretend nodes.
links_traffic() {
    local launch=(--nodes 'na:1,nb:1')
    # On a busy machine a guest can take a minute to run the command that mends a link.
    if [[ -v GUEST_DEVICE ]]; then launch=(--timeout 880 --mca btl_openib_reconnect_timeout 300); fi
    while [[ $1 != -- ]]; do
        launch+=("$1")
        shift
    done
    mpi_run "${launch[@]}" -n 2 "${links_striped[@]}" "$BUILD/tests/mpi/mpi_tests" \
        --effort light "${@:2}" traffic.mixed
}

links_only_recoveries_were_logged() {
    grep -Eq "$links_recovered" stderr || fail "no recovery was logged"
    ! grep -Ev "$links_health" stderr || fail "more than recoveries was logged"
}

links_soak() {
    unit_need tests/unit/unit_tests
    # Side by side, because a schedule mostly waits for its outages to end.
    printf 'OPENIB_SOAK_SEEDS=%s\n' 1-250 251-500 501-750 751-1000 |
        expect_success as-softhca-root xargs -P 4 -I SEEDS env SEEDS "$BUILD/tests/unit/unit_tests" \
            --gtest_brief=1 --gtest_filter='Soak.*'
    expect_count 4 '^soak: 250 schedules'
    expect_count 4 '^window soak: 250 schedules.* [1-9][0-9]* parkings, [1-9][0-9]* datagrams'
}
test_case full links/soak --timeout 1800 links_soak

# links_seeded PROFILE SEED...
links_seeded() {
    local seed
    for seed in "${@:2}"; do
        SOFTHCA_FAULTS="seed=$seed; random after=20 rate=2% count=8 ms=30" expect_success \
            links_traffic --profile "$SRC/contrib/softhca/profiles/$1.ini" --hostile "$seed" \
            "${links_hasty[@]}" -- --seed "$seed" --expect failovers,reconnections,replayed_messages
        links_only_recoveries_were_logged
    done
}
mpi_case both links/seeded links_seeded two-rail 1
for profile in default two-rail roce iwarp rc-only; do
    mpi_case full links/seeded-$profile --timeout 300 links_seeded $profile 2 3 4
done

links_short_outage() {
    SOFTHCA_FAULTS='port_silent after=100 ms=50 rank=1' expect_silent links_traffic \
        --mca btl_openib_ib_timeout 15 -- --expect-zero failovers
}
mpi_case full links/short-outage links_short_outage

# links_stops REGEX FAULTS MPI_RUN-ARGS...: both ends may say so before the job ends.
links_stops() {
    SOFTHCA_FAULTS=$2 capture links_traffic "${links_hasty[@]}" "${@:3}" --
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    grep -Eq "lost the connection between rank . on .* \(soft0:1\) and rank . on .* \(soft0:1\): $1" \
        stderr || fail "no message matches: $1"
    # On a busy machine, a peer can miss the roll call of so short a timeout before it answers.
    ! grep -Ev "$links_health| goes on waiting for " stderr | grep '^openib: ' | cut -d: -f2 | sort |
        uniq -d | grep . || fail "a host spoke twice"
}
mpi_case quick links/no-path links_stops '.*No path worked for 1 s' \
    'port_down after=100 ms=0 rank=1' --mca btl_openib_reconnect_timeout 1

# links_third_adapter [gpu]: a message is registered with its rail and a standby. Both fail for good
# under the read of one.
links_third_adapter() {
    need_large_registrations
    local rail lines=() launch=() buffers=()
    for rail in 0 1 2; do lines+=("[device soft$rail]" 'dmabuf = yes' '[port 1]' "wire = rail$rail"); done
    profile three.ini "${lines[@]}"
    if (($#)); then gpu_need && launch=(--soft-gpu) buffers=(--gpu all --expect gpu_registrations); fi
    local after # the read that is struck can also be a probe
    for after in 30 35 40; do
        SOFTHCA_FAULTS="port_down op=read after=$after ms=0 device=soft0 rank=1; port_down ms=0 device=soft1 rank=1" \
            expect_success mpi_run "${launch[@]}" --nodes na:1,nb:1 --profile "$PWD/three.ini" -n 2 "${links_hasty[@]}" \
            --mca btl_openib_max_rails 1 --mca btl_openib_reconnect_timeout 10 --mca btl_base_verbose 30 \
            "$BUILD/tests/mpi/mpi_tests" --effort light "${buffers[@]}" sizes.ping_pong
        ! grep -q 'no working adapter has the key' stderr || return 0
    done
    fail "the faults caught no message"
}
mpi_case both links/third-adapter links_third_adapter
mpi_case full links/third-adapter-gpu links_third_adapter gpu

mpi_case quick links/atomic-in-flight links_stops '.*--mca btl_openib_atomics software' \
    'lost_ack op=atomic after=5 rank=0' --mca btl_openib_atomics adapter

# links_windows FAULTS SEED...: every kind of epoch and window, with the default settings for them.
links_windows() {
    local seed
    for seed in "${@:2}"; do
        SOFTHCA_FAULTS="seed=$seed; $1" expect_success mpi_run --nodes na:2,nb:1 \
            --profile "$SRC/contrib/softhca/profiles/two-rail.ini" --hostile "$seed" -n 3 \
            "${links_hasty[@]}" "$BUILD/tests/mpi/mpi_tests" --effort light --seed "$seed" \
            --expect failovers "${links_window_tests[@]}"
        links_only_recoveries_were_logged
    done
}
links_locks() {
    links_window_tests=(atomics.locked_increments)
    links_windows 'lost_ack after=300 rate=1% count=4' 1
}
links_window_tests=(windows.model atomics.lock_excludes locks.mixed)
mpi_case quick links/window-locks links_locks
mpi_case both links/windows links_windows 'random after=50 rate=1% count=10 ms=30' 1
mpi_case full links/windows-soak --timeout 900 links_windows 'random after=20 rate=1% count=20 ms=30' {2..21}

# links_during ACTION...: runs traffic in a guest, and repeats ACTION, which breaks and mends links,
# until it has caught data in flight.
links_during() {
    links_progress=$(mktemp -p /run) # a growing file in the shared folder reads as zeros
    (
        trap - ERR
        links_traffic -- --stop-file "$SCRATCH/stop" --counters --expect failovers,reconnections
    ) >"$links_progress" 2>stderr &
    links_job=$!
    trap 'sed "/^round .* took 0/d" "$links_progress" stderr' EXIT
    links_await_growth 2
    until grep -q 'resent [1-9]' "$links_progress"; do
        "$@"
        links_await_growth 2
    done
    : >stop
    wait "$links_job" || fail "the job failed"
    links_only_recoveries_were_logged
}

# links_await_growth FIELD: until that field of the progress line has grown twice.
links_await_growth() {
    local seen
    seen=$(wc -l <"$links_progress")
    until awk -v seen="$seen" -v field="$1" 'NR > seen && !found[$field]++ { ++values }
        END { exit values < 3 }' "$links_progress"; do
        kill -0 "$links_job" || fail "the job ended"
        sleep 0.5
    done
}

# links_either_rail BREAK MEND
links_either_rail() {
    local rail
    for rail in 0 1; do
        links_await_growth $((8 + rail))
        guest link $rail "$1"
        links_await_growth 2
        guest link $rail "$2"
        links_await_growth $((8 + rail))
    done
}

# links_outage BREAK SECONDS MEND
links_outage() {
    guest link 0 "$1"
    local start=$SECONDS
    sleep "$2"
    guest link 0 "$3"
    echo "the outage took $((SECONDS - start)) s"
}

links_flap() {
    local rail
    while true; do
        for rail in 0 1; do
            sleep 3
            guest link $rail unplug
            sleep 2
            guest link $rail plug
        done
    done
}

links_hpcc() {
    links_flap &
    local flapping=$!
    apps_hpcc_input 200
    OPENBLAS_NUM_THREADS=1 expect_success mpi_run --timeout 1700 -n 4 "${links_striped[@]}" hpcc
    kill "$flapping"
    links_only_recoveries_were_logged
    apps_hpcc_verdict 4
}

# Taking a Soft-RoCE interface down spoils librdmacm for the boot, so these share none with others.
links_pair='--hosts 2 --rails 2 --memory 2048'
mpi_case full links/rxe-two-rails-unplug --guest "$links_pair" --timeout 900 \
    links_during links_either_rail unplug plug
mpi_case full links/rxe-two-rails-drop --guest "$links_pair" --timeout 900 \
    links_during links_either_rail drop pass
mpi_case full links/rxe-hpcc --guest "$links_pair" --timeout 1800 links_hpcc
mpi_case full links/rxe-two-rails-down --guest "$links_pair" --timeout 900 \
    links_during links_either_rail down up

for device in rxe siw; do
    links_pair="--device $device --hosts 2 --memory 2048"
    mpi_case full links/$device-unplug --guest "$links_pair" --timeout 900 \
        links_during links_outage unplug 10 plug
    mpi_case full links/$device-drop --guest "$links_pair" --timeout 900 \
        links_during links_outage drop 12 pass
    mpi_case full links/$device-down --guest "$links_pair" --timeout 900 \
        links_during links_outage down 10 up
done
mpi_case quick links/siw --guest '--device siw' links_during links_outage down 1 up
