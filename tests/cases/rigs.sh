# shellcheck shell=bash disable=SC2016 # commands for inner shells
# The test rigs themselves.

rigs_runner_verdicts() {
    mkdir cases build
    cp "$BUILD/stage.sh" build
    cat >cases/all.sh <<'END'
stops_early() { false; true; }
warns() { echo warning >&2; }
says_twice() { echo oops; echo oops; return 1; }
test_case quick passes true
test_case quick skips expect_silent skip "for a reason"
test_case quick stops-early stops_early
test_case quick stops-early-captured expect_success stops_early
test_case quick warns expect_silent warns
test_case quick says-twice expect_failure_once oops says_twice
test_case quick hangs --timeout 1 sleep 100
test_case full long false
END
    expect_failure_once '^1 passed, 5 failed, 1 skipped$' "$SRC/tests/run" --build build --cases cases
    expect_count 1 'SKIP  skips \(for a reason\)'
    expect_count 1 'FAIL  hangs \(timed out'
}
test_case quick rigs/runner-verdicts rigs_runner_verdicts

# 5.0's mpirun can hang if the ranks end at once, so they go on to an MPI program.
rigs_pretend_nodes() {
    expect_silent mpi_run --nodes na:2,nb:1 -n 3 sh -c 'hostname && exec "$@" >/dev/null' sh \
        "$BUILD/tests/mpi/mpi_tests" contact.everyone
    expect_equal 'na na nb' "$(sort stdout | xargs)"
}
test_case quick rigs/pretend-nodes rigs_pretend_nodes

rigs_over_tcp() {
    expect_output 'intact' mpi_run --btl --mca btl tcp,self "$@" -n 2 "$BUILD/examples/pingpong"
}

# rigs_rping ADDRESS: from host1 to host2.
rigs_rping() {
    guest on host2 timeout 20 rping -s -a "$1" -C 3 &
    until [[ $(guest on host2 rdma resource show cm_id) == *LISTEN* ]]; do sleep 0.2; done
    expect_success timeout 20 rping -c -a "$1" -C 3 -V -v
    expect_count 3 'ping data'
    wait
}

rigs_reaches_host2() {
    timeout 2 bash -c ': <>/dev/tcp/10.1.0.2/9' 2>&1 | cat >reply || true
    grep -q refused reply
}

rigs_links() {
    guest link 0 unplug
    until [[ $(ibv_devinfo -d rxe0) == *PORT_DOWN* ]]; do sleep 0.1; done
    guest link 0 plug
    until [[ $(ibv_devinfo -d rxe0) == *PORT_ACTIVE* ]]; do sleep 0.1; done
    rigs_reaches_host2
    guest link 0 drop
    expect_output PORT_ACTIVE ibv_devinfo -d rxe0
    if rigs_reaches_host2; then fail "packets pass a link that should drop them"; fi
    guest on host2 guest mtu 0 1500
    expect_output 'active_mtu:.*1024' guest on host2 ibv_devinfo -d rxe0
    guest reset
    expect_output 'active_mtu:.*4096' guest on host2 ibv_devinfo -d rxe0
    rigs_rping 10.1.0.2

    guest link 0 down
    expect_output PORT_DOWN ibv_devinfo -d rxe0
    guest link 0 up
    expect_output PORT_ACTIVE ibv_devinfo -d rxe0
}

rigs_unprivileged() {
    expect_silent mpi_run --user 64:8192 -n 2 bash -c 'echo "$(id -un) $(ulimit -Sl) $(ulimit -Hl)"'
    expect_count 2 '^nobody 64 8192$'
    expect_output rxe0 guest user 8192 ibv_devinfo
}

rigs_huge_pages() {
    guest huge-pages 4
    expect_output '^HugePages_Free: +4$' cat /proc/meminfo
}

rigs_guest_output() {
    capture "$SRC/contrib/guest/run" bash -c 'echo "$0"; echo two >&2; exit 3' 'one "1"'
    expect_equal 3 "$STATUS"
    expect_equal 'one "1"' "$(<stdout)"
    expect_equal two "$(tail -n 1 stderr)"
}

rigs_guest_panic() {
    expect_failure_once "the rig failed: a guest's kernel panicked" \
        "$SRC/contrib/guest/run" bash -c 'echo c >/proc/sysrq-trigger'
    expect_equal 125 "$STATUS"
}

rigs_second_boot() {
    mkdir cases build
    cp "$BUILD/stage.sh" build
    cat >cases/all.sh <<'END'
test_case quick passes --guest '' true
test_case quick panics --guest '' bash -c 'echo c >/proc/sysrq-trigger'
END
    expect_failure_once '^1 passed, 1 failed, 0 skipped$' "$SRC/tests/run" --build build --cases cases
    expect_count 1 'booting it once more'
}

test_case full rigs/guest-second-boot --timeout 300 rigs_second_boot
test_case full rigs/guest-output rigs_guest_output
test_case full rigs/guest-panic rigs_guest_panic
test_case full rigs/guest-huge-pages --guest '' rigs_huge_pages
test_case full rigs/guest-tcp --guest '--hosts 2' rigs_over_tcp --mca btl_tcp_if_include rail0
test_case full rigs/guest-links --timeout 90 --guest '--hosts 2 --rails 1' rigs_links
test_case full rigs/guest-unprivileged --guest '--hosts 2' rigs_unprivileged
test_case full rigs/guest-iwarp --guest '--device siw --hosts 2' rigs_rping 10.1.0.2
test_case full rigs/guest-ipv6 --guest '--hosts 2 --network ipv6' rigs_rping fd00::2
test_case full rigs/guest-routed --guest '--hosts 2 --network routed' rigs_rping 10.2.0.2
