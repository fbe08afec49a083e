# shellcheck shell=bash
# tests/run's --strict and -j.

# runner_with_cases: the cases on standard input, for `runner_run`.
runner_with_cases() {
    mkdir cases build
    cp "$BUILD/stage.sh" build
    cat >cases/all.sh
}

runner_run() {
    "$SRC/tests/run" --build build --cases cases "$@"
}

runner_strict() {
    runner_with_cases <<'END'
other_series() { need_series 4.1 && need_series 5.0; }
test_case quick expected other_series
test_case quick whole skip "needs a package"
test_case quick in-a-job expect_success echo 'skipped pages.locked: needs a package'
test_case quick in-a-unit-test expect_success echo '[  SKIPPED ] 2 tests.'
END
    expect_output '^2 passed, 0 failed, 2 skipped$' runner_run
    expect_failure_once '^0 passed, 3 failed, 1 skipped$' runner_run --strict
    expect_count 3 '^FAIL .*unexpected skip'
}
test_case quick runner/strict runner_strict

# The first two end only if they overlap, and the third fails if it overlaps either.
runner_side_by_side() {
    runner_with_cases <<'END'
meet() {
    touch "$MEETING/$1.came" "$MEETING/$1.runs"
    until [[ -e $MEETING/$2.came ]]; do sleep 0.05; done
    sleep 0.3
    rm "$MEETING/$1.runs"
}
nothing_runs() { sleep 0.1 && [[ -z $(find "$MEETING" -name '*.runs') ]]; }
test_case quick first --timeout 30 meet first second
test_case quick alone --alone nothing_runs
test_case quick second --timeout 30 meet second first
test_case quick fails false
test_case quick hangs --timeout 1 sleep 100
END
    MEETING=$PWD expect_failure_once '^3 passed, 2 failed, 0 skipped$' runner_run -j 3
}
test_case quick runner/side-by-side runner_side_by_side
