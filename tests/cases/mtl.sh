# shellcheck shell=bash
# What is the MTL's own. The cases of the other areas run over it too, unless they say --btl.
source "$SRC/tests/lib/mpi_tests.sh"

mtl_semantics=(buffers datatypes modes matching matching.rendezvous_truncation collectives
    mtl.cancelled_sends mtl.freed_context)
mtl_messages=ring_messages,send_messages
mtl_adapter_paths=$mtl_messages,get_bytes

test_case quick mtl/own mpi_tests -n 2 -- mtl.cancelled_sends mtl.freed_context \
    mtl.freed_at_finalize

mtl_bounded=(mtl.slow_receiver mtl.memory_returns)
test_case quick mtl/budget-holds mpi_tests -n 2 --mca mtl_openib_unexpected_limit 4m -- \
    "${mtl_bounded[@]}"

# mtl_budget_gives_way LIMIT MPI_RUN-ARGS... -- MPI_TESTS-ARGS...
mtl_budget_gives_way() {
    mpi_tests -n 3 --mca mtl_openib_unexpected_limit "$@" --expect budget_overdrafts \
        mtl.ahead_of_every_wait mtl.send_ahead mtl.ahead_of_the_end
}
test_case quick mtl/budget-gives-way mtl_budget_gives_way 256k --nodes na:1,nb:2 --
test_case quick mtl/budget-gives-way-threads mtl_budget_gives_way 0 --shared-memory -- \
    mtl.ahead_among_threads
test_case full mtl/budget-gives-way-hostile mtl_budget_gives_way 0 --hostile 1 -- \
    mtl.ahead_among_threads

mtl_overdrafts_in_summary() {
    expect_success mpi_run -n 2 --mca mtl_openib_unexpected_limit 0 \
        --mca btl_openib_summary total "$BUILD/tests/mpi/mpi_tests" mtl.send_ahead
    expect_count 1 'all 2 ranks: .*budget overdrafts [1-9]'
    expect_count 1 'hint: .*mtl_openib_unexpected_limit'
}
test_case quick mtl/budget-in-summary mtl_overdrafts_in_summary

# mtl_eager_as_ob1 MPI_RUN-ARGS...: the BTL is the control.
mtl_eager_as_ob1() {
    mpi_tests -n 2 --btl "$@" -- mtl.eager_as_ob1
    mpi_tests -n 2 --timeout 20 "$@" -- mtl.eager_as_ob1
}
test_case quick mtl/eager-as-ob1 mtl_eager_as_ob1 --mca btl_openib_receive_queues S,512,64
test_case full mtl/eager-as-ob1-low-limit mtl_eager_as_ob1 --mca btl_openib_eager_limit 256
test_case full mtl/eager-as-ob1-by-default mtl_eager_as_ob1

# mtl_shortcuts_are on|off MPI_RUN-ARGS...
mtl_shortcuts_are() {
    expect_success mpi_run -n 2 --mca btl_openib_verbose 1 "${@:2}" "$BUILD/examples/pingpong"
    expect_count 2 "MTL shortcuts are $1"
}
test_case quick mtl/shortcuts-on mtl_shortcuts_are on
test_case full mtl/shortcuts-off mtl_shortcuts_are off --mca mtl_openib_shortcuts no
test_case quick mtl/shared-memory mpi_tests --shared-memory -n 3 -- --effort light \
    --expect-zero $mtl_messages contact sizes "${mtl_semantics[@]}" flow threads rma.allocated
# A fast box has no room for all the requests of a rank whose sender is outside MPI.
test_case quick mtl/shared-memory-held mpi_tests --shared-memory -n 3 \
    --mca btl_vader_fbox_max 0 --mca btl_sm_fbox_max 0 -- mtl.neighbour_holds_fragments
test_case quick mtl/shared-memory-off mpi_tests --shared-memory -n 2 \
    --mca mtl_openib_shared_memory no -- --effort light --expect $mtl_adapter_paths sizes.ping_pong

# What 4.1 does when it is built without cross-memory attach, or a container forbids that.
mtl_emulated_single_copy() {
    need_series 4.1
    mpi_tests --shared-memory -n 2 --mca btl_vader_single_copy_mechanism emulated -- \
        --effort light --expect-zero $mtl_messages sizes
}
test_case quick mtl/shared-memory-emulated-copy mtl_emulated_single_copy

mtl_without_single_copy() {
    local off=(--mca btl_vader_single_copy_mechanism none)
    [[ $OMPI_SERIES == 4.1 ]] || off=(--mca smsc '^cma,knem,xpmem')
    mpi_tests --shared-memory -n 2 "${off[@]}" -- --expect-zero $mtl_messages \
        sizes "${mtl_semantics[@]}"
}
test_case full mtl/shared-memory-without-single-copy mtl_without_single_copy
test_case full mtl/shared-memory-everything mpi_tests --shared-memory -n 4 -- \
    --expect-zero $mtl_messages contact sizes "${mtl_semantics[@]}" flow threads exit.staggered
test_case full mtl/shared-memory-budget mpi_tests --shared-memory -n 2 \
    --mca mtl_openib_unexpected_limit 4m -- "${mtl_bounded[@]}"
test_case quick mtl/without-shortcuts mpi_tests -n 2 --mca mtl_openib_shortcuts no -- \
    --effort light sizes.ping_pong modes matching matching.rendezvous_truncation

test_case full mtl/least-budget mpi_tests -n 3 --mca mtl_openib_unexpected_limit 0 -- \
    --effort light contact sizes "${mtl_semantics[@]}" flow overlap threads
for limit in 100 200k; do
    test_case full mtl/eager-limit-$limit mpi_tests -n 2 --mca mtl_openib_eager_limit $limit \
        -- --effort light sizes datatypes modes flow
done
test_case full mtl/without-btl mpi_tests -n 2 --mca btl self --mca mtl openib -- --expect $mtl_adapter_paths \
    contact sizes.ping_pong

test_case quick mtl/bad-parameter expect_failure_once \
    '^openib: .*mtl_openib_eager_limit is .4x.: expected' mpi_run -n 2 \
    --mca mtl_openib_eager_limit 4x "$BUILD/tests/mpi/mpi_tests" contact
