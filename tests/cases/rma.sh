# shellcheck shell=bash
# One-sided communication. On one node Open MPI keeps locks in shared memory, so most cases use
# several, with unequal numbers of ranks.
source "$SRC/tests/lib/mpi_tests.sh"

rma_all=(rma atomics traffic.mixed)
rma_hardware=(--expect 'put_bytes,get_bytes,atomics')
rma_software=(--expect 'put_bytes,get_bytes,software_atomics')

mpi_case both rma/2+1 mpi_tests --nodes na:2,nb:1 -n 3 -- "${rma_hardware[@]}" "${rma_all[@]}"
mpi_case quick rma/1+2-hostile mpi_tests --hostile 1 --nodes na:1,nb:2 -n 3 -- --effort light \
    "${rma_hardware[@]}" "${rma_all[@]}"
mpi_case quick rma/software-atomics mpi_tests --nodes na:1,nb:2 -n 3 \
    --mca btl_openib_atomics software -- --effort light "${rma_software[@]}" \
    rma.outside_mpi "${rma_all[@]}"
mpi_case quick rma/4+4+2 mpi_tests --shared-memory --nodes na:4,nb:4,nc:2 -n 10 -- --effort light \
    "${rma_hardware[@]}" rma.outside_mpi rma.fence atomics.fetch_add_64
mpi_case quick rma/one-node mpi_tests -n 2 -- --effort light threads.one_sided "${rma_all[@]}"

# Otherwise osc/rdma would emulate one-sided operations with messages.
rma_accelerated() {
    need_series 5.0 6.0
    expect_success mpi_run --nodes na:1,nb:1 -n 2 --mca osc_base_verbose 100 \
        "$BUILD/tests/mpi/mpi_profiled"
    expect_count 2 'accelerated_query: selected btl: openib'
}
mpi_case quick rma/accelerated rma_accelerated

mpi_case full rma/4+4+2-everything --timeout 400 mpi_tests --timeout 380 --shared-memory \
    --nodes na:4,nb:4,nc:2 -n 10 -- "${rma_hardware[@]}" "${rma_all[@]}"
mpi_case full rma/software-atomics-hostile mpi_tests --hostile 2 --nodes na:2,nb:1 -n 3 \
    --mca btl_openib_atomics software -- "${rma_software[@]}" "${rma_all[@]}"
for atomics in auto software; do
    mpi_case full rma/threads-$atomics mpi_tests --nodes na:1,nb:1 -n 2 \
        --mca btl_openib_atomics $atomics -- threads.one_sided "${rma_all[@]}"
    mpi_case full rma/first-contact-outside-mpi-$atomics mpi_tests \
        --nodes na:1,nb:1,nc:1,nd:1,ne:1,nf:1,ng:1,nh:1 -n 8 --mca btl_openib_atomics $atomics -- \
        rma.outside_mpi
done

for layout in 2+1 1+2; do
    nodes=host1:${layout%+*},host2:${layout#*+}
    mpi_case full rma/rxe-$layout --guest '--hosts 2' mpi_tests --shared-memory --nodes "$nodes" \
        -n 3 -- "${rma_hardware[@]}" rma.outside_mpi "${rma_all[@]}"
    mpi_case full rma/siw-$layout --guest '--device siw --hosts 2' mpi_tests --shared-memory \
        --nodes "$nodes" -n 3 -- "${rma_software[@]}" rma.outside_mpi "${rma_all[@]}"
done
