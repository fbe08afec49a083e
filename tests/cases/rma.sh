# shellcheck shell=bash
# One-sided communication. The ranks of a node share the memory of allocated windows, so most cases
# use several nodes, with unequal numbers of ranks. Windows under link faults are in links.sh.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

rma_all=(rma atomics traffic.mixed windows)
rma_by_default=(--expect 'put_bytes,get_bytes' --expect-zero 'atomics,software_atomics')
rma_outside_mpi=(rma.outside_mpi atomics.owner_outside_mpi)

mpi_case both rma/2+1 mpi_tests --nodes na:2,nb:1 -n 3 -- "${rma_by_default[@]}" \
    atomics.reader_overtakes windows.one_message_epochs "${rma_all[@]}"
mpi_case quick rma/1+2-hostile mpi_tests --hostile 1 --nodes na:1,nb:2 -n 3 -- --effort light \
    --seed 2 "${rma_by_default[@]}" "${rma_outside_mpi[@]}" atomics.reader_overtakes "${rma_all[@]}"
mpi_case quick rma/adapter-atomics mpi_tests --nodes na:1,nb:2 -n 3 \
    --mca btl_openib_atomics adapter -- --effort light --seed 3 --expect atomics \
    atomics windows.model windows.misaligned windows.read_only
mpi_case quick rma/4+4+2 mpi_tests --shared-memory --nodes na:4,nb:4,nc:2 -n 10 -- --effort light \
    "${rma_by_default[@]}" rma.outside_mpi rma.fence atomics.fetch_add_64 atomics.readers_and_writers
mpi_case quick rma/one-node mpi_tests -n 2 -- --effort light "${rma_all[@]}"
mpi_case quick rma/within-host mpi_tests --shared-memory -n 3 -- --effort light \
    --expect-zero ring_messages,send_messages,datagram_messages,put_bytes,get_bytes rma.allocated
mpi_case both rma/threads mpi_tests --nodes na:2,nb:1 -n 3 -- --effort light \
    threads.one_sided atomics.threads windows.model locks.threads
mpi_case quick rma/two-rails mpi_tests --hostile 7 --nodes na:1,nb:1 -n 2 \
    --profile "$SRC/contrib/softhca/profiles/two-rail.ini" --mca btl_openib_stripe_threshold 16384 \
    -- --effort light --seed 5 "${rma_by_default[@]}" windows.model windows.pairs_in_order
mpi_case quick rma/options-off mpi_tests --nodes na:2,nb:1 -n 3 --mca osc_openib_gather_limit 0 \
    --mca osc_openib_shared_memory no --mca osc_openib_defer_locks 0 -- --effort light --seed 4 \
    atomics windows

# rma_few_links COUNTER MPI_RUN-ARG...: each rank has more peers than links.
rma_few_links() {
    mpi_tests --nodes na:2,nb:2,nc:1 -n 5 --mca btl_openib_max_links 2 "${@:2}" -- --effort light \
        --expect "$1" "${rma_few_links_tests[@]}"
}
rma_few_links_tests=(rma.fence windows.model atomics.lock_excludes atomics.owner_outside_mpi)
rma_few_links_everything() {
    rma_few_links_tests=("${rma_outside_mpi[@]}" windows.large "${rma_all[@]}")
    rma_few_links datagram_messages --timeout 280 --hostile 1
    rma_few_links parkings --timeout 280 --mca btl_openib_use_datagrams 0
    rma_few_links atomics --timeout 280 --mca btl_openib_atomics adapter
}
mpi_case quick rma/datagrams rma_few_links datagram_messages
mpi_case quick rma/parking rma_few_links parkings --mca btl_openib_use_datagrams 0
mpi_case full rma/few-links-everything --timeout 900 rma_few_links_everything

mpi_case quick rma/locks mpi_tests --nodes na:2,nb:1 -n 3 -- --effort light locks
mpi_case quick rma/locks-one-node mpi_tests -n 3 -- --effort light locks
test_case quick rma/locks-in-shared-memory mpi_tests -n 8 -- --effort light \
    locks.descending_writers locks.rare_writer
mpi_case full rma/locks-hostile mpi_tests --hostile 8 --nodes na:1,nb:2,nc:1 -n 4 \
    --mca osc_openib_defer_locks 0 -- locks locks.writer_outlasts_readers

test_case quick rma/write-barrier mpi_tests -n 2 -- signals.windows signals.receives
test_case quick rma/file-size-limit mpi_tests -n 2 -- signals.file_size_limit

# rma_in_dev_shm MOUNT-OPTIONS MPI_RUN-ARG...: as in a container.
rma_in_dev_shm() {
    local own=(unshare --mount)
    ((EUID == 0)) || own+=(--map-root-user)
    "${own[@]}" mount -t tmpfs shm /dev/shm || skip "needs root or user namespaces"
    # shellcheck disable=SC2016 # for the inner shell
    printf '#!/bin/bash\nexec %s sh -c %q - %q "$@"\n' "${own[*]}" \
        "mount -t tmpfs -o $1 shm /dev/shm"' && exec "$@"' "$(command -v openib_run)" >openib_run
    chmod +x openib_run
    PATH=$PWD:$PATH mpi_tests -n 2 "${@:2}" -- signals.small_dev_shm
}
test_case quick rma/small-dev-shm rma_in_dev_shm size=64m --shared-memory
test_case quick rma/read-only-dev-shm rma_in_dev_shm size=1m,ro

mpi_case quick rma/bad-option expect_failure_once "osc_openib_gather_limit is .4x." \
    mpi_run -n 2 --mca osc_openib_gather_limit 4x "$BUILD/examples/pingpong"

# rma_served_by openib|other COMMAND...: the command runs `windows.derived`, which makes one window.
rma_served_by() {
    OMPI_MCA_btl_base_verbose=100 expect_success "${@:2}"
    expect_count "$([[ $1 == openib ]] && echo 2 || echo 0)" 'osc/openib serves a window'
}

rma_plain_mpirun() {
    export_component_path
    allow_oversubscription
    rma_served_by openib on_device with_deadline 60 mpirun --mca btl openib -n 2 \
        "$BUILD/tests/mpi/mpi_tests" windows.derived
}
test_case quick rma/plain-mpirun rma_plain_mpirun

# osc/sm would take this window if pml/monitoring hid who carries the job.
rma_under_monitoring() {
    local pml
    for pml in cm ob1; do
        rma_served_by openib mpi_run -n 2 --mca pml $pml,monitoring --mca pml_monitoring_enable 1 \
            --mca osc ^monitoring,ucx "$BUILD/tests/mpi/mpi_tests" windows.hints
    done
}
test_case quick rma/under-monitoring rma_under_monitoring

# As scripts for the stock component do.
rma_asks_for_osc_rdma() {
    local launch=(--nodes 'na:1,nb:1' -n 2)
    rma_served_by openib mpi_run "${launch[@]}" --mca osc rdma --mca osc_openib_replace_rdma false \
        --mca btl_openib_flags send,put,get,fetching-atomics "$BUILD/tests/mpi/mpi_tests" \
        windows.derived
    mpi_tests "${launch[@]}" --mca osc rdma,sm -- --effort light windows rma.shared_memory
}
mpi_case quick rma/osc-rdma rma_asks_for_osc_rdma

# rma_with_flags FLAGS...: values of btl_openib_flags that sites have posted.
rma_with_flags() {
    local flags unused
    for flags; do
        unused=put_bytes,get_bytes
        ((flags & 2)) && unused=get_bytes
        mpi_tests --nodes na:1,nb:1 -n 2 --mca btl_openib_flags "$flags" -- --effort light \
            --expect-zero "$unused" rma.fence windows.large atomics.lock_excludes
    done
}
mpi_case quick rma/send-only rma_with_flags 305
mpi_case full rma/other-flags rma_with_flags 1 3 9

# The ranks that have a port must make the same choice as those that have none.
rma_without_port() {
    profile up '[device soft0]'
    profile down '[device soft0]' '[port 1]' 'state = down'
    local first
    for first in down up; do
        expect_success with_profiles $first down -- --btl --nodes na:1,nb:1 --mca btl openib,tcp,self \
            --mca btl_tcp_if_include "$([[ $OMPI_SERIES == 4.1 ]] && echo lo || echo pretend0)" \
            -- rma.fence atomics.lock_excludes
        expect_count 2 '^ok '
    done
}
test_case quick rma/no-usable-port rma_without_port

rma_beyond_memlock() {
    # shellcheck disable=SC2034 # for memlock_limited
    memlock_traffic=(--expect registration_failures windows.large windows.model)
    OMPI_MCA_osc_openib_shared_memory=false expect_output '^ok windows.model' \
        memlock_limited $((8 << 20)) 2
}
mpi_case quick rma/beyond-memlock rma_beyond_memlock

# Whether its puts and gets are MPI's accumulates by default depends on its version.
rma_armci() {
    [[ -f /usr/include/armci.h ]] || skip "needs the Debian package libarmci-mpi-dev"
    "$(PATH=$MPI_BIN command -v mpicc.openmpi || echo mpicc)" -o armci_order \
        "$SRC/tests/mpi/armci_order.c" -larmci-openmpi
    rma_run_armci
    rma_run_armci -x ARMCI_RMA_ATOMICITY=0
}

# Debian 13's ARMCI always prints a warning about Open MPI.
rma_run_armci() {
    expect_success mpi_run --nodes na:2,nb:1 -n 3 "$@" ./armci_order
    expect_count 1 '^ok armci'
    expect_equal '' "$(grep -v 'ARMCI Warning: MPI Datatypes are broken' stderr)"
}
mpi_case full rma/armci rma_armci

mpi_case full rma/4+4+2-everything --timeout 600 mpi_tests --timeout 580 --shared-memory \
    --nodes na:4,nb:4,nc:2 -n 10 -- "${rma_by_default[@]}" "${rma_all[@]}"
mpi_case full rma/first-contact-outside-mpi mpi_tests \
    --nodes na:1,nb:1,nc:1,nd:1,ne:1,nf:1,ng:1,nh:1 -n 8 -- "${rma_outside_mpi[@]}"
mpi_case full rma/adapter-atomics-without-any mpi_tests --nodes na:1,nb:2 -n 3 \
    --profile "$SRC/contrib/softhca/profiles/rc-only.ini" --mca btl_openib_atomics adapter -- \
    --effort light --expect software_atomics atomics

test_case full rma/rxe-order --guest '--hosts 2' --timeout 600 mpi_tests --timeout 580 \
    --nodes host1:2,host2:1 -n 3 -- "${rma_by_default[@]}" windows.model windows.pairs_in_order locks

for layout in 2+1 1+2; do
    nodes=host1:${layout%+*},host2:${layout#*+}
    for device in rxe siw; do
        rma_guests='--hosts 2'
        [[ $device == siw ]] && rma_guests='--device siw --hosts 2'
        mpi_case full "rma/$device-$layout" --guest "$rma_guests" --timeout 900 mpi_tests \
            --timeout 880 --shared-memory --nodes "$nodes" -n 3 -- "${rma_by_default[@]}" \
            "${rma_outside_mpi[@]}" "${rma_all[@]}"
    done
done
