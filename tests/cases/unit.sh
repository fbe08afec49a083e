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

# The instructions of each job in tests/unit/match_depth.cc, at one depth and at four times that.
unit_linear_in_depth() {
    need_command valgrind valgrind
    unit_need tests/unit/unit_tests
    expect_success valgrind --quiet --tool=callgrind --collect-atstart=no \
        --toggle-collect=counted_job --dump-after=counted_job --callgrind-out-file=counts \
        "$BUILD/tests/unit/unit_tests" --gtest_filter='Depth.*'
    local name shallow deep dump=1 steep=''
    while read -r name; do
        shallow=$(awk '/^totals/ { print $2 }' "counts.$dump")
        deep=$(awk '/^totals/ { print $2 }' "counts.$((dump + 1))")
        echo "$name: $shallow and $deep instructions"
        ((deep < 8 * shallow)) || steep+=" $name"
        dump=$((dump + 2))
    done < <(grep -oP 'OK \] \KDepth\.\w+' "$SCRATCH/stdout")
    ((dump > 1)) || fail "nothing was counted"
    [[ -z $steep ]] || fail "worse than linear:$steep"
}
test_case quick unit/linear-in-depth unit_linear_in_depth
