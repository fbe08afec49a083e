# shellcheck shell=bash
# Debian's MPI programs, unmodified.
source "$SRC/tests/lib/mpi_tests.sh"

# apps_hpcc_input MATRIX-SIZE [ROWS COLUMNS]: the other benchmarks' sizes follow from the matrix's.
apps_hpcc_input() {
    need_command hpcc hpcc
    # HPL's input, a value a line: one matrix in blocks of 40 on a grid of ranks, and usual algorithms.
    printf '%s\n' title title HPL.out 8 1 "$1" 1 40 0 1 "${2-2}" "${3-2}" 16.0 1 2 1 4 1 2 1 1 1 1 \
        1 1 2 64 0 0 1 8 separator 0 0 0 0 >hpccinf.txt
}

# apps_hpcc_verdict RANKS
apps_hpcc_verdict() {
    expect_output '^Success=1' cat hpccoutf.txt
    expect_count 0 'FAILED|\(failed\)'
    # Above four ranks RandomAccess keeps four receives, and cancels some that have completed. It
    # then loses a few updates over TCP too, and passes itself with up to 1%.
    (($1 > 4)) || expect_count 0 '^MPIRandomAccess(_LCG)?_Errors=[^0]'
    expect_count 1 "^CommWorldProcs=$1\$"
}

# apps_hpcc MATRIX-SIZE [MPI_RUN-ARG...]
apps_hpcc() {
    apps_hpcc_input "$1"
    OPENBLAS_NUM_THREADS=1 expect_silent mpi_run "${@:2}" -n 4 hpcc
    apps_hpcc_verdict 4
}

# apps_netpipe LARGEST-MESSAGE [MPI_RUN-ARG...]
apps_netpipe() {
    need_command NPopenmpi netpipe-openmpi
    expect_success mpi_run "${@:2}" -n 2 NPopenmpi -i -n 5 -u "$1" -o "$PWD/netpipe.out"
    expect_count 0 'Integrity check failed|openib'
    (($(grep -c 'Integrity check passed' stderr) > 25)) || fail "too few sizes were checked"
}

apps_mpi4py() {
    /usr/bin/python3 -c 'import mpi4py' || skip "needs the Debian package python3-mpi4py"
    expect_output '^ok ring' mpi_run "$@" /usr/bin/python3 -m mpi4py "$SRC/tests/mpi/ring.py"
}

apps_melt() {
    expect_silent mpi_run -n 4 lmp -in "$SRC/tests/mpi/melt.lammps" -log none
    sed -n '/^ *Step/,/^Loop time/p' stdout | sed '$d' >"$1"
}

apps_lammps() {
    need_command lmp lammps
    export OMP_NUM_THREADS=1
    over_tcp apps_melt tcp.thermo
    apps_melt openib.thermo
    expect_equal 12 "$(wc -l <openib.thermo)"
    diff tcp.thermo openib.thermo
}

# apps_trace PROGRAM: leaves the names of the calls that two ranks made, one a line, in stdout.
apps_trace() {
    expect_success mpi_run -n 2 eztrace -t openmpi "$1"
    otf2-print "${1##*/}"_trace/eztrace_log.otf2 >events
    expect_success sed -n 's/^ENTER.*Region: "\([^"]*\)".*/\L\1/p' events
}

apps_eztrace() {
    need_command eztrace eztrace
    need_command otf2-print otf2-tools
    # On each rank, 202 rounds of four small sizes and 7 of three large ones.
    apps_trace "$BUILD/examples/pingpong"
    expect_count 1658 '^mpi_send$'
    expect_count 1658 '^mpi_recv$'
    expect_count 2 '^mpi_barrier$'
    expect_count 0 '^mpi_(isend|irecv|allreduce|bcast)$'
    compile_fortran "$SRC/tests/mpi/ring.F90" -o ring
    apps_trace ./ring
    expect_count 12 '^mpi_sendrecv_?$'
    expect_count 2 '^mpi_allreduce_?$'
    expect_count 0 '^mpi_(i?send|i?recv|barrier|bcast)_?$'
}

# apps_beside_tcp RESULTS-SED-SCRIPT REQUESTS PROGRAM...: it gives the same results over TCP as over
# openib, where rank 1 loses a rail for good after so many requests.
apps_beside_tcp() {
    local osc=^ucx
    [[ $OMPI_SERIES == 4.1 ]] && osc=sm,pt2pt
    OMPI_MCA_osc=$osc over_tcp expect_success mpi_run -n 4 "${@:3}"
    sed -nE "$1" stdout | sort >tcp.results
    [[ -s tcp.results ]] || fail "no results over TCP"
    SOFTHCA_FAULTS="port_down after=$2 ms=0 rank=1" expect_success mpi_run --nodes na:1,nb:3 \
        --profile "$SRC/contrib/softhca/profiles/two-rail.ini" -n 4 "${@:3}"
    grep -q 'recovered the connection' stderr || fail "no rail was lost"
    sed -nE "$1" stdout | sort | diff tcp.results -
}

# The order of the accumulates can change the last digits of an energy.
apps_nwchem() {
    need_command nwchem.openmpi nwchem-openmpi
    # It leaves a communicator unfreed, and 5.0.7's coll/han then corrupts the heap, over TCP too.
    [[ $OMPI_SERIES != 5.0 ]] || export OMPI_MCA_coll=^han
    OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TEST_SECONDS=400 apps_beside_tcp \
        's/^ *Total (SCF|MP2|DFT) energy[ =]*(-[0-9]+\.[0-9]{7}).*/\1 \2/p' 2000 \
        nwchem.openmpi "$SRC/tests/mpi/water.nw"
    expect_equal 'DFT MP2 SCF' "$(cut -d ' ' -f 1 tcp.results | uniq | xargs)"
}

# Not coarray_burgers_pde, whose numbers change from run to run over TCP too.
apps_coarrays() {
    local program folder=(/usr/lib/*/open-coarrays/openmpi/bin/OpenCoarrays-*-tests)
    [[ -d ${folder[0]} ]] || skip "needs the Debian package libcoarrays-openmpi-dev"
    for program in atomics coarray_distributed_transpose strided_get strided_sendget \
        get_with_vector_index send_with_vector_index static_event_post_issue_293; do
        apps_beside_tcp 's/.*test passed.*/passed/Ip' 20 "${folder[0]}/$program"
    done
}

mpi_case both apps/hpcc apps_hpcc 500
mpi_case quick apps/netpipe apps_netpipe 4194304
mpi_case quick apps/mpi4py apps_mpi4py --nodes na:2,nb:1 -n 3
mpi_case full apps/hpcc-hostile --timeout 400 apps_hpcc 1000 --hostile 1 --timeout 380
mpi_case full apps/lammps apps_lammps
mpi_case full apps/eztrace apps_eztrace
mpi_case full apps/nwchem --timeout 900 apps_nwchem
mpi_case full apps/coarrays --timeout 600 apps_coarrays

for device in rxe siw; do
    for hosts in 1 2; do
        apps_guest='' name=$device
        [[ $device == siw ]] && apps_guest='--device siw'
        [[ $hosts == 2 ]] && apps_guest+="${apps_guest:+ }--hosts 2" name+=-two-hosts
        mpi_case full apps/hpcc-$name --guest "$apps_guest" --timeout 900 apps_hpcc 200 --timeout 880
        mpi_case full apps/netpipe-$name --guest "$apps_guest" apps_netpipe 1048576
        mpi_case full apps/mpi4py-$name --guest "$apps_guest" apps_mpi4py -n 2
    done
done
