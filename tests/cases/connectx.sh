# shellcheck shell=bash
# The ConnectX model under the real libibverbs and libmlx5. Most of its witnesses are other people's
# programs, run as in softhca.sh.
source "$SRC/tests/lib/connectx.sh"
source "$SRC/tests/lib/mpi_tests.sh"

test_case quick connectx/verbs on_connectx verbs_on_profile default 0 '-Cm.*'
test_case quick connectx/verbs-roce-hostile on_connectx verbs_on_profile roce 1 '-Cm.*'
test_case quick connectx/pingpongs on_connectx softhca_pingpongs
test_case quick connectx/perftest on_connectx softhca_perftest
test_case quick connectx/queues on_connectx verbs_tests connectx_test

connectx_example() {
    SOFTHCA_STATS=$PWD/stats expect_output intact mpi_run "$@" -n 2 "$BUILD/examples/pingpong"
    (($(softhca_sum pinned_queue_bytes) == 0 && $(softhca_sum peak_pinned_bytes) > $(softhca_sum peak_registered_bytes))) ||
        fail "the provider's queues were not pinned and released"
}
mpi_case both connectx/example on_connectx connectx_example

# connectx_ucx TRANSPORTS
connectx_ucx() {
    need_softhca
    need_no_memlock_limit
    allow_oversubscription
    expect_output '^ *1048576 ' with_deadline 100 as-softhca-root mpirun -n 2 --mca pml ucx \
        --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any -x "UCX_TLS=$1,self" \
        -x UCX_IB_MLX5_DEVX=no -x "SOFTHCA_STATS=$PWD/stats" -x "LD_LIBRARY_PATH=$COMPONENTS" \
        -x LD_PRELOAD=libsofthca_connectx.so \
        "$PREFIX/bin/openib_perftest" --tests latency --sizes 8,16k,1M --seconds 0.002
    (($(softhca_sum bytes) > 4 << 20)) || fail "the data did not cross softhca"
}
test_case quick connectx/ucx-rc connectx_ucx rc_mlx5,ud_mlx5
test_case quick connectx/ucx-ud connectx_ucx ud_mlx5

# The same count twice, with the provider in it and the model not.
connectx_counted() {
    need_command valgrind valgrind
    [[ -x $BUILD/tests/verbs/connectx_test ]] || skip "needs the Debian package libgtest-dev"
    local run
    for run in first second; do
        expect_success on_device valgrind --quiet --tool=callgrind --fair-sched=yes \
            --collect-atstart=no --toggle-collect='*counted_verbs*' --callgrind-out-file=$run \
            "$BUILD/tests/verbs/connectx_test" --gtest_filter='*.AfterSettling*'
    done
    expect_equal "$(grep ^totals first)" "$(grep ^totals second)"
    expect_success callgrind_annotate --auto=no --threshold=100 first
    grep -q libmlx5 "$SCRATCH/stdout" || fail "the provider was not counted"
    expect_count 0 'libsofthca_connectx'
}
test_case full connectx/counted on_connectx connectx_counted

# connectx_unit GTEST-FILTER [VARIABLE=VALUE...]
connectx_unit() {
    need_softhca
    need_no_memlock_limit
    [[ -x $BUILD/tests/unit/connectx_tests ]] || skip "needs the Debian package libgtest-dev"
    expect_output 'PASSED +\] [1-9]' env "${@:2}" as-softhca-root \
        "$BUILD/tests/unit/connectx_tests" --gtest_brief=1 --gtest_filter="$1"
}
test_case quick connectx/backends connectx_unit 'Backends.*'
test_case quick connectx/placement-and-options connectx_unit 'Placement.*:Ece.*'
test_case quick connectx/short-operations connectx_unit 'Window.*:Window/*/0'
test_case full connectx/single-threaded connectx_unit 'Soak.*' OPENIB_TEST_BACKEND=classic \
    MLX5_SINGLE_THREADED=1

connectx_info() {
    expect_output '^  back end: direct$' on_device openib_info
    OMPI_MCA_btl_openib_backend=Extended expect_output '"backend": "extended"' on_device openib_info --json
    SOFTHCA_FAULTS='fail_post count=always' expect_output '^  back end: classic$' on_device openib_info
    expect_count 2 '^Warning: The .* back end failed its self-test on .*: a send failed'
}
test_case quick connectx/info on_connectx connectx_info

connectx_fallback() {
    SOFTHCA_FAULTS=fail_post expect_success mpi_run -n 2 "$BUILD/examples/pingpong"
    expect_count 1 'direct back end failed its self-test.* The extended one is used'
}
test_case quick connectx/fallback on_connectx connectx_fallback

for backend in classic extended direct; do
    tier=full
    [[ $backend == direct ]] && tier=quick
    test_case $tier connectx/soak-$backend connectx_unit 'Soak.*' OPENIB_TEST_BACKEND=$backend
    mpi_case $tier connectx/brief-$backend on_connectx with_backend $backend mpi_tests -n 2 -- \
        --effort light contact sizes.ping_pong modes rma.fence atomics.fetch_add_64
    mpi_case full connectx/mpi-$backend on_connectx with_backend $backend mpi_tests -n 3 -- \
        --effort light threads "${mpi_everything[@]}"
    mpi_case full connectx/mpi-mlx5-hostile-$backend on_connectx with_backend $backend mpi_tests \
        --hostile 3 --nodes na:2,nb:1 --profile "$SRC/contrib/softhca/profiles/mlx5.ini" -n 3 -- \
        --effort light "${mpi_everything[@]}"
done
