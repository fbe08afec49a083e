# shellcheck shell=bash
# What the cases that run the programs of tests/mpi share.

mpi_semantics=(buffers datatypes modes matching collectives)
# shellcheck disable=SC2034 # used by the cases
mpi_everything=(contact sizes "${mpi_semantics[@]}" flow overlap exit.staggered)

# mpi_case TIER NAME [OPTION VALUE]... COMMAND...: as test_case, for the MTL. The same over the BTL
# becomes NAME-btl, in the full tier; the TIER "both" makes the two of them quick.
mpi_case() {
    local mtl_tier=$1 btl_tier=full name=$2 options=()
    shift 2
    if [[ $mtl_tier == both ]]; then btl_tier=quick mtl_tier=quick; fi
    while [[ $1 == --* ]]; do
        [[ $1 == --alone ]] || { options+=("$1") && shift; }
        options+=("$1")
        shift
    done
    test_case "$mtl_tier" "$name" "${options[@]}" "$@"
    test_case "$btl_tier" "$name-btl" "${options[@]}" over_btl "$@"
}

over_btl() {
    export TEST_BTL=1
    "$@"
}

# mpi_tests MPI_RUN-ARGS... -- MPI_TESTS-ARGS...: emulated guests get the light effort.
mpi_tests() {
    local launch=() effort=normal
    while [[ $1 != -- ]]; do
        launch+=("$1")
        shift
    done
    if [[ -v GUEST_DEVICE ]]; then effort=light; fi
    TEST_FLAGS=$SCRATCH expect_output '^ok ' mpi_run "${launch[@]}" -x TEST_FLAGS \
        "$BUILD/tests/mpi/mpi_tests" --effort "$effort" "${@:2}"
}

# over_tcp COMMAND...: its jobs use the TCP BTL, on one host, as the control for a run over openib.
over_tcp() {
    TEST_BTL=0 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo "$@"
}

# need_library NAME DEBIAN-PACKAGE
need_library() {
    [[ $(PATH=$PATH:/sbin ldconfig -p) == *"$1 "* ]] || skip "needs $1, from the Debian package $2"
}

# compile_fortran MPIFORT-ARGS...
compile_fortran() {
    need_command gfortran gfortran
    "$(PATH=$MPI_BIN command -v mpifort.openmpi || echo mpifort)" "$@"
}

# Ends the server that `mpi_run --name-server uri` starts, when the case ends.
stop_name_server_at_exit() {
    trap '[[ ! -s $SCRATCH/uri.pid ]] || kill "$(<"$SCRATCH/uri.pid")"' EXIT
}

# with_backend BACKEND COMMAND...: its jobs use that back end.
with_backend() {
    export OMPI_MCA_btl_openib_backend=$1
    expect_success mpi_run -n 2 --mca btl_base_verbose 30 "$BUILD/examples/pingpong"
    expect_count 2 "uses the $1 back end"
    "${@:2}"
}
