# shellcheck shell=bash
# Spawned jobs, and separately started ones that meet by name.
source "$SRC/tests/lib/mpi_tests.sh"

dynamic_job() {
    mpi_run --name-server uri -n "$1" "$BUILD/tests/mpi/mpi_dynamic" "${@:2}"
}

dynamic_spawn() {
    expect_output '^ok spawn' mpi_run -n 2 "$@" "$BUILD/tests/mpi/mpi_dynamic" spawn 2 stay
}

# Later children's sockets get the numbers of earlier ones' in mpirun.
dynamic_spawn_often() {
    expect_output '^ok spawn' mpi_run -n 2 "$BUILD/tests/mpi/mpi_dynamic" spawn 60 leave
}

# The parent starts without a launcher, so it needs what openib_run sets against a hang on 4.1.
dynamic_spawn_from_singleton() {
    need_softhca
    export_component_path
    allow_oversubscription
    export OMPI_MCA_btl=openib,self PRTE_ALLOW_RUN_AS_ROOT{,_CONFIRM}=1
    [[ $OMPI_SERIES != 4.1 ]] || export EVENT_NOEPOLL=1
    expect_success on_device timeout -k 5 60 "$BUILD/tests/mpi/mpi_dynamic" spawn 2 stay
    expect_count 1 '^ok spawn'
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

# dynamic_outlive END CALL [QUIET-SECONDS]: a job ends in that way, and one that is connected goes on.
dynamic_outlive() {
    local timeout=3 outliving
    [[ ! -v GUEST_DEVICE ]] || timeout=20
    export OMPI_MCA_btl_openib_reconnect_timeout=$timeout OMPI_MCA_btl_openib_link_timeout=$((timeout / 2))
    stop_name_server_at_exit
    (trap - ERR && dynamic_job 3 outlive "$1" "$2" $((timeout + 1))) >outliving.out 2>outliving.err &
    outliving=$!
    capture dynamic_job 2 precede "$1" "$2" "${3-0}"
    expect_count 1 '^ok precede'
    [[ $1 != finalizes ]] || expect_equal 0 "$STATUS"
    STATUS=0
    wait "$outliving" || STATUS=$?
    cat outliving.out outliving.err >&9
    if [[ $1 == dies ]]; then
        ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
        grep -q '^openib: .*lost the connection .* no sign of life' outliving.err || fail "no reason was given"
    else
        expect_equal "0: ok outlive" "$STATUS: $(cat outliving.out outliving.err)"
    fi
}

dynamic_on_iwarp() {
    need_softhca
    SOFTHCA_PROFILE=$SRC/contrib/softhca/profiles/iwarp.ini "$@"
}

dynamic_with_carrier() {
    OMPI_MCA_btl_openib_cpc_include=$1 "${@:2}"
}

mpi_case quick dynamic/spawn dynamic_spawn
# Without datagrams, the heartbeats go through the launcher while it is connecting the jobs.
test_case quick dynamic/spawn-iwarp dynamic_on_iwarp dynamic_spawn
mpi_case quick dynamic/client-exits-first dynamic_meet serve connect
mpi_case both dynamic/dead-job-receive dynamic_outlive dies receive
mpi_case full dynamic/dead-job-probe dynamic_outlive dies probe
mpi_case full dynamic/quiet-then-dead-job-wait dynamic_outlive dies wait 7
mpi_case full dynamic/finalized-job dynamic_outlive finalizes receive
test_case quick dynamic/cancel-to-finalized-job dynamic_outlive finalizes cancel
mpi_case full dynamic/disconnected-job dynamic_outlive disconnects-and-dies receive
mpi_case full dynamic/dead-job-iwarp dynamic_on_iwarp dynamic_outlive dies receive 7
mpi_case full dynamic/finalized-job-iwarp dynamic_on_iwarp dynamic_outlive finalizes receive
mpi_case full dynamic/rxe-dead-job --guest '' dynamic_outlive dies receive
mpi_case full dynamic/server-exits-first dynamic_meet connect serve
mpi_case full dynamic/republish dynamic_republish
test_case full dynamic/spawn-often dynamic_spawn_often
mpi_case full dynamic/spawn-pmix dynamic_with_carrier pmix dynamic_spawn
test_case full dynamic/singleton-pmix dynamic_with_carrier pmix dynamic_spawn_from_singleton
mpi_case full dynamic/meet-pmix dynamic_with_carrier pmix dynamic_meet serve connect
mpi_case full dynamic/rxe-spawn --guest '' dynamic_spawn
mpi_case full dynamic/rxe-meet --guest '' dynamic_meet serve connect
mpi_case full dynamic/siw-meet --guest '--device siw' dynamic_meet serve connect
