# shellcheck shell=bash
# The registration cache must notice every way in which an address gets new pages. Only the guests'
# devices pin pages, so only they show stale data; softhca shows deadlocks and aborts.
source "$SRC/tests/lib/mpi_tests.sh"

cache_by_c_library=(pages fork)
cache_all=("${cache_by_c_library[@]}" unhooked)
cache_user=(--user unlimited)

# cache_mode_is MODE MPI_RUN-ARGS...: the summary names it, and gives the obstacle to a better one.
cache_mode_is() {
    expect_success mpi_run -n 2 --mca btl_openib_summary 1 "${@:2}" "$BUILD/tests/mpi/mpi_tests" \
        --effort light contact.one_way
    expect_count 2 "rank .: cache mode: $1"
}

cache_modes() {
    local refused='because the system call userfaultfd is refused .*seccomp'
    expect_output '^Registration cache: ' on_device openib_info
    grep -q 'cache: userfaultfd' stdout || skip "needs userfaultfd: $(sed -n 's/.*, because //p' stdout)"
    cache_mode_is 'userfaultfd \([^()]*\)$'
    cache_mode_is 'userfaultfd \(' --mca mpi_leave_pinned 1
    cache_mode_is "own-memory .*$refused" --no-userfaultfd
    cache_mode_is "hooks .*$refused" --no-userfaultfd --mca mpi_leave_pinned 1
    cache_mode_is 'own-memory .* memory hooks do not work' --no-userfaultfd \
        --mca mpi_leave_pinned 1 --mca memory ^patcher
    cache_mode_is 'off .*mpi_leave_pinned is 0' --mca mpi_leave_pinned 0

    local confined=$BUILD/tests/mpi/without_userfaultfd
    expect_output "^Registration cache: own-memory .*$refused" on_device "$confined" openib_info
    OMPI_MCA_mpi_leave_pinned=1 expect_output '"mode": "hooks"' on_device "$confined" openib_info --json
    OMPI_MCA_mpi_leave_pinned=0 expect_output '"mode": "off"' on_device openib_info --json
}
test_case quick cache/modes cache_modes

# cache_watched MPI_RUN-ARGS...
cache_watched() {
    mpi_tests -n 2 "$@" -- --effort light --expect get_bytes cache.watched cache.own_memory \
        "${cache_all[@]}"
}

cache_refused() {
    mpi_tests -n 2 --no-userfaultfd "$@" -- --effort light --expect get_bytes cache.own_memory \
        "${cache_all[@]}"
}

# Open MPI 5.0 loads UCX's library, which would patch it too.
cache_leaves_c_library() {
    export UCX_MEM_EVENTS=no UCX_MEM_MMAP_HOOK_MODE=none
    mpi_tests -n 2 -- pages.munmap cache.c_library_is_whole
    mpi_tests -n 2 --no-userfaultfd -- pages.munmap cache.c_library_is_whole
}

cache_hooked() {
    mpi_tests -n 2 --no-userfaultfd --mca mpi_leave_pinned 1 "$@" -- --effort light cache.reuse \
        "${cache_by_c_library[@]}"
}

# cache_preloaded LIBRARY DEBIAN-PACKAGE MPI_RUN-ARGS...
cache_preloaded() {
    need_library "$1" "$2"
    mpi_tests -n 2 -x "LD_PRELOAD=$1${LD_PRELOAD:+:$LD_PRELOAD}" "${@:3}" -- --effort light \
        cache.watched "${cache_all[@]}"
}

cache_go() {
    [[ -x $BUILD/tests/mpi/slices ]] || skip "needs go, from the Debian package golang-go"
    expect_output '^ok slices' mpi_run -n 2 "${cache_user[@]}" "$BUILD/tests/mpi/slices"
    expect_output '^ok slices' mpi_run -n 2 "${cache_user[@]}" --no-userfaultfd \
        "$BUILD/tests/mpi/slices"
}

cache_huge_pages() {
    guest huge-pages 8
    mpi_tests -n 2 -- unhooked.huge_pages
}

mpi_case both cache/softhca cache_watched
mpi_case quick cache/softhca-refused cache_refused
test_case quick cache/c-library cache_leaves_c_library
mpi_case quick cache/softhca-hooks cache_hooked
mpi_case quick cache/rxe --guest '' cache_watched "${cache_user[@]}"
mpi_case quick cache/rxe-refused --guest '' cache_refused "${cache_user[@]}"
mpi_case quick cache/rxe-go --guest '' cache_go
mpi_case full cache/rxe-hooks --guest '' cache_hooked "${cache_user[@]}"
mpi_case full cache/siw --guest '--device siw' cache_watched
mpi_case full cache/rxe-threads --guest '' mpi_tests -n 2 -- pages.thread_stacks "${cache_all[@]}"
mpi_case full cache/rxe-huge-pages --guest '' cache_huge_pages
mpi_case full cache/rxe-jemalloc --guest '' cache_preloaded libjemalloc.so.2 libjemalloc2
mpi_case full cache/rxe-gperftools --guest '' cache_preloaded libtcmalloc_minimal.so.4 \
    libtcmalloc-minimal4
# UCX's library patches the C library's mapping functions, once its component is opened.
mpi_case full cache/rxe-ucx --guest '' cache_preloaded libucp.so.0 libucx0 --mca osc rdma,sm,ucx
# This setting asks that a child lack the pages of transfers under way.
mpi_case full cache/rxe-fork-safe --guest '' mpi_tests -n 2 -x RDMAV_FORK_SAFE=1 -- pages \
    fork.after_registration
mpi_case full cache/rxe-windows --guest '--hosts 2' mpi_tests -n 2 -- rma.recreated
