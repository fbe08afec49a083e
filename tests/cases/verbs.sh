# shellcheck shell=bash
# One set of verbs tests for softhca and for the kernel's devices, so that they cannot drift apart.

# verbs_tests PROGRAM [GTEST-FILTER]
verbs_tests() {
    [[ -x $BUILD/tests/verbs/$1 ]] || skip "needs the Debian package libgtest-dev"
    expect_success on_device "$BUILD/tests/verbs/$1" --gtest_brief=1 --gtest_filter="${2-*}"
    expect_count 1 '^\[  PASSED  \] [1-9]'
}

# verbs_on_profile PROFILE HOSTILE-SEED [GTEST-FILTER]
verbs_on_profile() {
    need_softhca
    SOFTHCA_PROFILE=$SRC/contrib/softhca/profiles/$1.ini SOFTHCA_HOSTILE=$2 \
        verbs_tests verbs_test "${3-*}"
}

verbs_on_soft_iwarp() {
    VERBS_TEST_ADDRESS=10.1.0.1 verbs_tests verbs_test 'Cm.*'
}

# softhca has no connection manager on InfiniBand, and iWARP connects in no other way.
test_case quick verbs/infiniband verbs_on_profile default 0 '-Cm.*'
test_case quick verbs/roce verbs_on_profile roce 0
test_case quick verbs/roce-hostile verbs_on_profile roce 1
test_case quick verbs/iwarp verbs_on_profile iwarp 0 'Cm.*'
test_case quick verbs/soft-roce --guest '' verbs_tests verbs_test
test_case full verbs/soft-iwarp --guest '--device siw' verbs_on_soft_iwarp
