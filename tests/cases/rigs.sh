# shellcheck shell=bash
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

rigs_pretend_nodes() {
    expect_silent mpi_run --nodes na:2,nb:1 -n 3 hostname
    expect_equal 'na na nb' "$(sort stdout | xargs)"
}
test_case quick rigs/pretend-nodes rigs_pretend_nodes
