# shellcheck shell=bash disable=SC2317 # functions called by name
# The srun recipe of docs/administration.md, under a real Slurm with two pretend nodes.

# slurm_recipe LINES PROGRAM...: runs the manual's batch script with LINES before its srun.
slurm_recipe() {
    need_softhca
    need_command slurmd slurm-wlm
    need_command modulecmd environment-modules
    ((EUID == 0)) || skip "needs root"
    printf '#!/bin/bash\n' >program
    printf '%q ' exec env LD_PRELOAD="$COMPONENTS/libsofthca.so" "${@:2}" >>program
    chmod +x program
    {
        printf '%s\n' '#!/bin/bash -e' '#SBATCH --nodes 2 --ntasks-per-node 2 --output job.out --error job.err' \
            'source /usr/share/modules/init/bash' "module use $PREFIX/share/openib/modulefiles"
        sed -n '/^## Slurm/,/^## [^S]/s/^    //p' "$SRC/docs/administration.md" |
            sed -n '/^module load/,/^srun/p' | awk -v more="$1" '/^srun/ { print more } { print }'
    } >job.sh
    grep -q '^srun .*\./program$' job.sh || fail "the manual has no recipe"
    OMPI_MCA_mpi_yield_when_idle=1 capture with_deadline 200 "$SRC/tests/lib/pretend-slurm" sbatch --quiet --wait job.sh
    cat job.out >>stdout
    cat job.err >>stderr
    cat job.out job.err >&9
}

# slurm_pairs TRANSPORT LINES: openib between the nodes, and shared memory within them.
slurm_pairs() {
    slurm_recipe "$2" openib_perftest --pairs --per-rank --seconds 0.002
    expect_equal 0 "$STATUS"
    expect_count 1 "^Transport: openib $1, on 4 of 6 links"
    expect_count 1 '^Transport: pml .*, btl (vader|sm) \(NOT openib\), on 2 of 6 links'
    expect_count 0 '^openib: '
}
slurm_btl() { slurm_pairs BTL ''; }
slurm_mtl() { slurm_pairs MTL 'export OMPI_MCA_pml=cm'; }
test_case full slurm/btl --timeout 300 slurm_btl
test_case full slurm/mtl --timeout 300 slurm_mtl

slurm_recipe_runs_the_mtl() {
    slurm_recipe '' openib_perftest --tests latency --sizes 8 --seconds 0.002
    expect_equal 0 "$STATUS"
    expect_count 1 '^Transport: openib MTL, and (vader|sm) within the host$'
}
test_case full slurm/recipe-runs-the-mtl --timeout 300 slurm_recipe_runs_the_mtl

slurm_dead_first_host() {
    printf '%s\n' 'version = 1' '[device soft0]' '[port 1]' >nb.ini
    echo 'state = down' | cat nb.ini - >na.ini
    # shellcheck disable=SC2016 # for each rank's shell
    slurm_recipe '' sh -c 'SOFTHCA_PROFILE=$(uname -n).ini exec "$@"' sh \
        openib_perftest --pairs --check --seconds 0.002
    expect_equal 3 "$STATUS"
    expect_count 1 '^No usable port: na\. '
}
test_case full slurm/dead-first-host --timeout 300 slurm_dead_first_host

slurm_windows() {
    slurm_recipe 'export OMPI_MCA_btl_openib_summary=total' "$BUILD/tests/mpi/mpi_tests" --effort light \
        --expect put_bytes rma.fence atomics.fetch_add_64 atomics.lock_excludes
    expect_equal 0 "$STATUS"
    expect_count 3 '^ok '
    expect_count 1 '^openib: na: all 4 ranks: ports: '
}
test_case full slurm/windows --timeout 300 slurm_windows

# Slurm's PMIx server has no name service, and this device no other way to connect.
slurm_no_carrier() {
    SOFTHCA_PROFILE=$SRC/contrib/softhca/profiles/rc-only.ini slurm_recipe '' openib_perftest --sizes 8
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    expect_count 2 "^openib: n[ab]: soft0:1 can connect only through the launcher's name service"
    expect_count 0 'No path worked'
}
test_case full slurm/no-carrier --timeout 300 slurm_no_carrier

# slurm_beside: the lines on standard input run beside srun, once all four ranks have started.
slurm_beside() {
    {
        echo 'until [[ -f pid.0 && -f pid.1 && -f pid.2 && -f pid.3 ]]; do sleep 0.1; done'
        cat
    } >beside.sh
    echo 'bash beside.sh &'
}

# The manual's command for a whole job.
slurm_top() {
    local command
    command=$(grep -o 'srun --overlap [^`]*' "$SRC/docs/administration.md")
    slurm_recipe "$(slurm_beside <<END
until grep -qs 'which waits' top.txt || ((SECONDS > 90)); do ${command/JOB/\$SLURM_JOB_ID} >top.txt; done
kill "\$(<pid.0)"
END
    )" "$BUILD/tests/mpi/mpi_watched" ring
    expect_output '^rank 0 waits for rank 1, which waits for rank 2, which waits for rank 3' cat top.txt
    expect_count 2 '^PORT on n[ab] '
}
test_case full slurm/top --timeout 300 slurm_top

slurm_hasty='export OMPI_MCA_btl_openib_reconnect_timeout=2 OMPI_MCA_btl_openib_close_timeout=2'

# slurm_stopped MODE SIGNAL [LINES]: rank 1 has a message for rank 2, and rank 3 vouches for that host.
# In a barrier, rank 0 may have one too, and be the first to say so.
slurm_stopped() {
    slurm_recipe "$(echo "$slurm_hasty; ${3-}" && slurm_beside <<END
kill -STOP "\$(<pid.2)"
touch go
until grep -q '^openib: ' job.err; do sleep 0.1; done
sleep 4
kill -$2 "\$(<pid.2)"
END
    )" "$BUILD/tests/mpi/mpi_watched" "$1"
    expect_count 1 '^openib: na: .*rank [01] on na goes on waiting for rank 2 on nb, which seems to be stopped'
    expect_count 1 '^openib: '
    if [[ $2 == CONT ]]; then
        expect_equal 0 "$STATUS"
    else
        ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    fi
}
test_case full slurm/stopped --timeout 300 slurm_stopped late-and-stay CONT
test_case full slurm/stopped-while-others-finalize --timeout 300 slurm_stopped late CONT
test_case full slurm/stopped-while-others-finalize-btl --timeout 300 slurm_stopped late CONT \
    'export OMPI_MCA_pml=ob1'
test_case full slurm/stopped-on-datagrams --timeout 300 slurm_stopped late CONT \
    'export OMPI_MCA_btl_openib_use_datagrams=1'
test_case full slurm/stopped-then-killed --timeout 300 slurm_stopped late-and-stay KILL

# slurm_unreachable REGEX FAULTS
slurm_unreachable() {
    touch go
    SOFTHCA_FAULTS=$2 slurm_recipe "$slurm_hasty" "$BUILD/tests/mpi/mpi_watched" late-and-stay
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    grep -Eq "No path worked for 2 s .* $1" stderr || fail "no message matches: $1"
    expect_count 0 'goes on waiting'
}
test_case full slurm/host-unreachable --timeout 300 slurm_unreachable 'Check that the peer' 'datagram_loss rate=100%'
test_case full slurm/running-but-unreachable --timeout 300 slurm_unreachable 'The peer is running' \
    'qp_error count=always'

# slurm_last_message MILLISECONDS: rank 1's port is silent for so long from its last message on, and
# its host's ranks go straight to MPI_Finalize.
slurm_last_message() {
    SOFTHCA_FAULTS="port_silent op=send after=1 ms=$1 rank=1" slurm_recipe \
        'export OMPI_MCA_btl_openib_close_timeout=1 OMPI_MCA_btl_openib_link_timeout=1
        export OMPI_MCA_btl_openib_reconnect_timeout=8' "$BUILD/tests/mpi/mpi_watched" last-message
}
slurm_last_message_is_late() {
    slurm_last_message 3000
    expect_equal 0 "$STATUS"
    expect_count 1 '^received$'
}
slurm_last_message_is_lost() {
    slurm_last_message 0
    ((STATUS != 0 && STATUS != 124)) || fail "status $STATUS"
    expect_count 1 '^openib: na: lost the connection .* No path worked for 8 s'
    expect_count 0 '^received$'
}
test_case full slurm/last-message-late --timeout 300 slurm_last_message_is_late
test_case full slurm/last-message-lost --timeout 300 slurm_last_message_is_lost
