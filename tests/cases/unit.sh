# shellcheck shell=bash
# The engine's unit and property tests. They link softhca, so they need no adapter.

unit_need() {
    [[ -x $BUILD/$1 ]] || skip "needs the Debian packages libgtest-dev and librapidcheck-dev"
    need_no_memlock_limit # the engines of one test share a process
}

unit_program() {
    unit_need "$1"
    expect_success as-softhca-root "$BUILD/$1" --gtest_brief=1
}
test_case quick unit/engine unit_program tests/unit/unit_tests
test_case quick unit/completion unit_program tests/common/completion_test
test_case quick unit/settings unit_program tests/common/settings_test
test_case quick unit/memory-hooks unit_program tests/common/memory_hooks_test
