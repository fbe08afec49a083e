# shellcheck shell=bash
# The engine's unit and property tests. They link softhca, so they need no adapter.

unit_engine() {
    [[ -x $BUILD/tests/unit/unit_tests ]] ||
        skip "needs the Debian packages libgtest-dev and librapidcheck-dev"
    expect_success "$BUILD/tests/unit/unit_tests" --gtest_brief=1
}
test_case quick unit/engine unit_engine
