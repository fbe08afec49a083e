# shellcheck shell=bash
# Spawned jobs, and separately started ones that meet by name.
source "$SRC/tests/lib/mpi_tests.sh"

dynamic_job() {
    mpi_run --name-server uri -n "$1" "$BUILD/tests/mpi/mpi_dynamic" "${@:2}"
}

dynamic_spawn() {
    expect_output '^ok spawn' mpi_run -n 2 "$@" "$BUILD/tests/mpi/mpi_dynamic" spawn 2 stay
}

# dynamic_meet ROLE OTHER-ROLE: one job outlives two others, which come one after the other.
dynamic_meet() {
    stop_name_server_at_exit
    dynamic_job 2 "$1" 2 stay >staying.out 2>staying.err &
    local staying=$! ranks status=0
    for ranks in 1 2; do
        [[ ! -s staying.err ]] || break
        expect_output "^ok $2" dynamic_job $ranks "$2" 1 leave
    done
    wait "$staying" || status=$?
    expect_equal "ok $1" "$(cat staying.out staying.err)"
    expect_equal 0 "$status"
}

# A second job publishes the name that a first one left behind. 5.0's server keeps both entries and
# then finds neither, over any transport, so there the first job has to withdraw its own.
dynamic_republish() {
    local first=publish
    [[ $OMPI_SERIES == 4.1 ]] || first=publish-and-withdraw
    stop_name_server_at_exit
    expect_output '^found old$' dynamic_job 1 $first old
    expect_output '^found new$' dynamic_job 1 publish new
}

dynamic_with_carrier() {
    OMPI_MCA_btl_openib_cpc_include=$1 "${@:2}"
}

mpi_case quick dynamic/spawn dynamic_spawn
mpi_case quick dynamic/client-exits-first dynamic_meet serve connect
mpi_case full dynamic/server-exits-first dynamic_meet connect serve
mpi_case full dynamic/republish dynamic_republish
mpi_case full dynamic/spawn-pmix dynamic_with_carrier pmix dynamic_spawn
mpi_case full dynamic/meet-pmix dynamic_with_carrier pmix dynamic_meet serve connect
mpi_case full dynamic/rxe-spawn --guest '' dynamic_spawn
mpi_case full dynamic/rxe-meet --guest '' dynamic_meet serve connect
mpi_case full dynamic/siw-meet --guest '--device siw' dynamic_meet serve connect
