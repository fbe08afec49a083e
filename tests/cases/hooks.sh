# shellcheck shell=bash
# The registration cache must notice every way in which an address gets new pages. Only the guests'
# devices pin pages, so only they show stale data; softhca shows deadlocks and aborts.
source "$SRC/tests/lib/mpi_tests.sh"

hooks_all=(pages fork)

hooks_preloaded() {
    need_library "$1" "$2"
    mpi_tests -n 2 -x "LD_PRELOAD=$1" -- "${hooks_all[@]}"
}

# UCX's library patches the same functions as Open MPI does, once its component is opened.
hooks_beside_ucx() {
    need_library libucp.so.0 libucx0
    mpi_tests -n 2 -x LD_PRELOAD=libucp.so.0 --mca osc rdma,sm,ucx -- "${hooks_all[@]}"
}

mpi_case quick hooks/softhca mpi_tests -n 2 -- --effort light --expect cache_hits "${hooks_all[@]}"
mpi_case quick hooks/rxe --guest '' mpi_tests -n 2 -- --expect cache_hits,get_bytes "${hooks_all[@]}"
mpi_case full hooks/siw --guest '--device siw' mpi_tests -n 2 -- --expect cache_hits "${hooks_all[@]}"
mpi_case full hooks/rxe-threads --guest '' mpi_tests -n 2 -- pages.thread_stacks "${hooks_all[@]}"
mpi_case full hooks/rxe-disabled --guest '' mpi_tests -n 2 --mca memory ^patcher -- "${hooks_all[@]}"
mpi_case full hooks/rxe-jemalloc --guest '' hooks_preloaded libjemalloc.so.2 libjemalloc2
mpi_case full hooks/rxe-ucx --guest '' hooks_beside_ucx
# This setting asks that a child lack the pages of transfers under way.
mpi_case full hooks/rxe-fork-safe --guest '' mpi_tests -n 2 -x RDMAV_FORK_SAFE=1 -- pages \
    fork.after_registration
mpi_case full hooks/rxe-windows --guest '--hosts 2' mpi_tests -n 2 -- rma.recreated
