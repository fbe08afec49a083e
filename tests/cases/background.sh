# shellcheck shell=bash
# Progress while the application is outside MPI.
source "$SRC/tests/lib/mpi_tests.sh"

background_all=(background.both_absent background.receiver_absent background.behind_others background)

background_tests() {
    need_large_registrations
    mpi_tests "$@"
}

test_case quick background/hostile background_tests --hostile 1 -n 2 -- --effort light \
    "${background_all[@]}"
test_case quick background/threads background_tests -n 2 -- --effort light --threads \
    "${background_all[@]}"
test_case full background/without-shortcuts background_tests -n 4 --mca mtl_openib_shortcuts no -- \
    "${background_all[@]}"
test_case full background/off mpi_tests -n 2 --mca mtl_openib_background_threshold 0 -- background
test_case full background/rxe --guest '' mpi_tests -n 2 -- "${background_all[@]}"
test_case full background/siw --guest '--device siw' mpi_tests -n 2 -- "${background_all[@]}"

background_under_faults() {
    need_large_registrations
    SOFTHCA_FAULTS='seed=1; random after=20 rate=2% count=8 ms=30' TEST_FLAGS=$SCRATCH \
        expect_success mpi_run --profile "$SRC/contrib/softhca/profiles/two-rail.ini" -n 2 \
        --mca btl_openib_ib_timeout 8 --mca btl_openib_link_timeout 1 -x TEST_FLAGS \
        "$BUILD/tests/mpi/mpi_tests" --effort light --expect failovers "${background_all[@]}"
}
test_case quick background/faults background_under_faults

mpi_case both background/window-behind-flood mpi_tests --nodes na:1,nb:1 -n 2 -- paused.window
mpi_case full background/window-behind-datagrams mpi_tests --nodes na:1,nb:1 -n 2 \
    --mca btl_openib_use_datagrams 1 --mca btl_openib_promotion_threshold 1000000 -- paused.window
mpi_case full background/rxe-window-behind-flood --guest '--hosts 2' mpi_tests -n 2 -- paused.window
