# shellcheck shell=bash
# The ConnectX model under the real libibverbs and libmlx5. Most of its witnesses are other people's
# programs, run as in softhca.sh.
source "$SRC/tests/lib/connectx.sh"
source "$SRC/tests/lib/mpi_tests.sh"

test_case quick connectx/verbs on_connectx verbs_on_profile default 0 '-Cm.*'
test_case quick connectx/verbs-roce-hostile on_connectx verbs_on_profile roce 1 '-Cm.*'
test_case quick connectx/pingpongs on_connectx softhca_pingpongs
test_case quick connectx/perftest on_connectx softhca_perftest

connectx_example() {
    SOFTHCA_STATS=$PWD/stats expect_output intact mpi_run "$@" -n 2 "$BUILD/examples/pingpong"
    (($(softhca_sum pinned_queue_bytes) == 0 && $(softhca_sum peak_pinned_bytes) > $(softhca_sum peak_registered_bytes))) ||
        fail "the provider's queues were not pinned and released"
}
mpi_case both connectx/example on_connectx connectx_example
