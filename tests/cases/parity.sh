# shellcheck shell=bash
# The MTL under those parts of Open MPI that programs use over pml/ob1.
source "$SRC/tests/lib/mpi_tests.sh"

# parity_report NAME LEVEL MPI_RUN-ARGS...: leaves pml/monitoring's counts in the file NAME.
parity_report() {
    mpi_tests -n 3 "${@:3}" --mca pml_monitoring_enable "$2" --mca pml_monitoring_enable_output 3 \
        --mca pml_monitoring_filename "$SCRATCH/$1" --mca osc ^monitoring,ucx \
        --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_alltoall_algorithm 1 -- --effort light \
        modes.{standard,synchronous,buffered,buffered_restart,buffered_without_room} datatypes \
        collectives.{rooted,all_to_all,reductions,nonblocking}
    grep -h '^[EI]\s' "$1".*.prof >"$1"
}

# The linear all-to-all starts persistent requests. coll/monitoring crashes on an intercommunicator.
parity_monitoring() {
    parity_report btl "$1" --btl --mca pml ob1,monitoring
    parity_report mtl "$1"
    expect_equal 6 "$(grep -Ec '^E\s.*\s[1-9][0-9]* msgs' mtl)"
    diff btl mtl
}
test_case quick parity/monitoring parity_monitoring 2
test_case full parity/monitoring-unfiltered parity_monitoring 1

test_case quick parity/without-shortcuts mpi_tests -n 2 --mca mtl_openib_shortcuts no -- \
    modes.buffered_without_room modes.buffered_too_large datatypes.destroyed
test_case full parity/datatypes-among-threads mpi_tests -n 2 -- --threads datatypes.destroyed

# Both complete requests by callbacks, in which they free them and start others.
parity_collectives() {
    mpi_tests --shared-memory --nodes na:2,nb:2 -n 4 --mca "coll_$1_priority" 100 -- --effort light \
        collectives
}
mpi_case full parity/coll-adapt parity_collectives adapt
mpi_case full parity/coll-han parity_collectives han

parity_windows_by_messages() {
    need_series 4.1
    mpi_tests --nodes na:1,nb:1 -n 2 --mca osc pt2pt -- --effort light rma.fence atomics.lock_excludes
}
mpi_case full parity/osc-pt2pt parity_windows_by_messages

parity_partitioned() {
    need_series 5.0 6.0
    expect_output '^ok partitioned' mpi_run -n 3 "$BUILD/tests/mpi/mpi_partitioned"
}
mpi_case quick parity/partitioned parity_partitioned

# parity_other_pml BTL-LIST: a job on the MTL accepts one on pml/ob1.
parity_other_pml() {
    local server served=0 refusal='^openib: .*, and cannot be connected to job .*, which runs on pml/'
    stop_name_server_at_exit
    (trap - ERR && TEST_SECONDS=60 dynamic_job 2 serve 1 leave) 2>server.err &
    server=$!
    TEST_SECONDS=40 OMPI_MCA_btl_tcp_if_include=lo capture mpi_run --btl --name-server uri \
        --mca btl "$1" -n 2 "$BUILD/tests/mpi/mpi_dynamic" connect 1 leave
    wait "$server" || served=$?
    cat server.err >&9
    ((STATUS != 0 && served != 0 && served != 124)) || fail "statuses $STATUS, $served"
    expect_equal 1 "$(grep -Ec "${refusal}ob1" server.err)"
    # A job without openib does not learn that the other has ended, and may wait until its deadline.
    [[ $1 == openib* ]] || return 0
    ((STATUS != 124)) || fail "the job on the BTL hung"
    expect_count 1 "${refusal}cm"
}
test_case quick parity/job-on-ob1 parity_other_pml openib,tcp,self
test_case full parity/job-on-tcp parity_other_pml tcp,self
