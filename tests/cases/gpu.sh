# shellcheck shell=bash
# Buffers on the pretend GPU. Open MPI reduces in GPU memory only if it was built with CUDA.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

gpu_semantics=(modes datatypes collectives.rooted collectives.all_to_all collectives.nonblocking gpu)
gpu_staged=(--expect gpu_staged_bytes)

gpu_need() {
    [[ $OMPI_SERIES != 4.1 || -v TEST_CUDA ]] || skip "only for Open MPI 5.0 and later"
}

# gpu_tests MPI_RUN-ARGS... -- MPI_TESTS-ARGS...
gpu_tests() {
    gpu_need
    mpi_tests --soft-gpu "$@"
}

# gpu_run MPI_RUN-ARGS... -- MPI_TESTS-ARGS...: on two ranks, whatever the outcome.
gpu_run() {
    local launch=()
    gpu_need
    while [[ $1 != -- ]]; do launch+=("$1") && shift; done
    mpi_run --soft-gpu "${launch[@]}" -n 2 "$BUILD/tests/mpi/mpi_tests" --effort light "${@:2}"
}

mpi_case both gpu/staged gpu_tests -n 2 -- --effort light --gpu all "${gpu_staged[@]}" \
    sizes "${gpu_semantics[@]}" gpu.copies_once
mpi_case both gpu/staged-one-end gpu_tests --hostile 1 -n 2 -- --effort light --gpu leaders \
    "${gpu_staged[@]}" sizes.ping_pong modes gpu gpu.copies_once
for ranks in leaders followers all managed; do
    mpi_case full gpu/staged-hostile-$ranks --timeout 400 gpu_tests --timeout 380 --hostile 2 \
        -n 4 -- --effort light --gpu $ranks "${gpu_staged[@]}" sizes "${gpu_semantics[@]}"
done
mpi_case full gpu/threads gpu_tests -n 3 -- --effort light --gpu all --threads \
    "${gpu_staged[@]}" threads modes gpu
mpi_case full gpu/least-staging gpu_tests -n 2 --mca btl_openib_gpu_staging_bytes 64k -- \
    --effort light --gpu all "${gpu_staged[@]}" modes gpu
mpi_case both gpu/absent-reader gpu_tests -n 3 --mca btl_openib_gpu_staging_bytes 1m -- \
    --gpu all gpu.absent_reader
mpi_case full gpu/shared-memory gpu_tests --shared-memory -n 2 -- --effort light --gpu leaders \
    sizes.ping_pong "${gpu_semantics[@]}"

gpu_displaced=(gpu.displaced_messages gpu.displaced_copies gpu.displaced_windows)
mpi_case both gpu/displaced gpu_tests --nodes na:1,nb:1 -n 2 -- --gpu all "${gpu_displaced[@]}"
mpi_case full gpu/displaced-shared-memory gpu_tests --shared-memory -n 2 -- --gpu leaders \
    "${gpu_displaced[@]}"

gpu_displaced_switch() {
    gpu_need
    capture gpu_run --mca btl_openib_gpu_locate_data false -- --gpu all gpu.displaced_copies
    expect_equal 139 "$STATUS"
}
test_case full gpu/displaced-without-patch gpu_displaced_switch

# gpu_direct_profile [DEVICE-KEY]: writes direct.ini, with two adapters that take a dma-buf.
gpu_direct_profile() {
    profile direct.ini '[device soft0]' 'dmabuf = yes' "$@" '[port 1]' 'wire = first' \
        '[device soft1]' 'dmabuf = yes' "$@" '[port 1]' 'wire = second'
}

# gpu_direct MPI_RUN-ARGS... -- MPI_TESTS-ARGS...
gpu_direct() {
    gpu_direct_profile
    gpu_tests --profile "$SCRATCH/direct.ini" "$@" --expect gpu_registrations \
        --expect-zero gpu_staged_bytes
}
mpi_case both gpu/direct gpu_direct --hostile 3 -n 2 -- --effort light --gpu all \
    sizes.ping_pong modes gpu gpu.copies_nothing gpu.windows_copy_nothing
for ranks in leaders followers all; do
    mpi_case full gpu/direct-hostile-$ranks --timeout 400 gpu_direct --timeout 380 --hostile 4 \
        -n 4 -- --effort light --gpu $ranks sizes "${gpu_semantics[@]}" windows.model
done

test_case full gpu/direct-in-background gpu_direct -n 2 -- --effort light --gpu all \
    background.receiver_absent

mpi_case full gpu/direct-uncached gpu_direct -n 2 --mca btl_openib_gpu_cached_bytes 0 \
    --mca btl_openib_gpu_direct 1 -- --effort light --gpu all gpu gpu.copies_nothing

# gpu_use_rocm KERNEL-OPTION...
gpu_use_rocm() {
    printf 'CONFIG_%s=y\n' "$@" >kernel-config
    export SOFTGPU_DMABUF=hsa OMPI_MCA_btl_openib_gpu_kernel_config_file=$SCRATCH/kernel-config
}

gpu_freed_memory() {
    export SOFTGPU_BYTES=3G
    gpu_direct -n 2 -- --gpu all gpu.freed_at_once
    gpu_direct -n 2 --mca btl_openib_gpu_cached_bytes 4g -- --gpu all gpu.freed_soon
}
mpi_case quick gpu/freed-memory gpu_freed_memory

gpu_rocm() {
    gpu_use_rocm PCI_P2PDMA DMABUF_MOVE_NOTIFY
    SOFTGPU_BYTES=3G gpu_direct -n 2 -- --effort light --gpu all gpu.registered_once \
        gpu.freed_at_once gpu.reused_address
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu all gpu.remapped
    gpu_use_rocm PCI_P2PDMA
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu all --expect-zero gpu_registrations \
        gpu.copies_once
}
mpi_case quick gpu/rocm gpu_rocm

gpu_direct_is_tried() {
    profile broken.ini '[device soft0]' 'dmabuf = yes' '[device soft1]' 'dmabuf = fails'
    local staged=(--effort light --gpu all --expect-zero 'gpu_registrations,failovers'
        gpu.reused_address gpu.copies_once)
    gpu_tests --profile "$SCRATCH/broken.ini" -n 2 -- "${staged[@]}" gpu.windows
    expect_success gpu_run --profile "$SCRATCH/broken.ini" --mca btl_openib_gpu_direct 1 -- \
        "${staged[@]}"
    expect_count 1 '^openib: .*soft1 is not given GPU memory \(a trial read failed'
}
mpi_case quick gpu/direct-is-tried gpu_direct_is_tried

# Each of these stages all the same.
gpu_direct_falls_back() {
    local staged=(--effort light --expect-zero gpu_registrations gpu.reused_address gpu.copies_once)
    gpu_direct_profile
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu managed "${staged[@]}"
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 --mca btl_openib_gpu_direct 0 -- --gpu all \
        "${staged[@]}"
    SOFTGPU_DMABUF=none gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu all "${staged[@]}"
    SOFTGPU_LINK=pcie gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu all "${staged[@]}"
    gpu_direct_profile 'transport = iwarp'
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --gpu all "${staged[@]}"
    profile half.ini '[device soft0]' 'dmabuf = yes' '[device soft1]'
    expect_success gpu_run --profile "$SCRATCH/half.ini" --mca btl_openib_gpu_direct 1 -- \
        --gpu all "${staged[@]}"
    expect_count 1 '^openib: .*an adapter refuses GPU memory'
}
mpi_case full gpu/direct-falls-back gpu_direct_falls_back

gpu_direct_at_one_end() {
    gpu_need
    gpu_direct_profile
    expect_output '^ok gpu.many' mpi_run --soft-gpu --profile "$SCRATCH/direct.ini" -n 2 \
        "$SRC/tests/lib/by-rank" 'OMPI_MCA_btl_openib_gpu_direct=0 1' "$BUILD/tests/mpi/mpi_tests" \
        --effort light --gpu all --expect gpu_staged_bytes,gpu_registrations modes gpu windows.model
}
mpi_case full gpu/direct-at-one-end gpu_direct_at_one_end

mpi_case quick gpu/windows gpu_tests --hostile 5 --nodes na:2,nb:1 -n 3 -- --effort light \
    --gpu leaders windows.model
for ranks in followers all; do
    mpi_case full gpu/windows-$ranks gpu_tests --hostile 6 --nodes na:2,nb:1 -n 3 \
        --mca btl_openib_atomics adapter -- --effort light --gpu $ranks windows.model gpu.windows
done
# The processor can use managed memory too, so that every test can look into its windows.
mpi_case full gpu/windows-managed gpu_tests --nodes na:2,nb:1 -n 3 -- --effort light --gpu managed \
    rma atomics windows

# A rank with no GPU at all still has to ask for its peer's bytes.
gpu_one_host_without() {
    gpu_need
    expect_output '^ok gpu.copies' mpi_run --soft-gpu -n 2 "$SRC/tests/lib/by-rank" \
        'OMPI_MCA_accelerator=soft null' "$BUILD/tests/mpi/mpi_tests" --effort light --gpu leaders \
        "${gpu_staged[@]}" modes gpu gpu.copies_once
}
mpi_case full gpu/one-host-without gpu_one_host_without

# Without a stream or pinned memory the copies block, and nothing else changes.
gpu_blocking_copies() {
    local failing
    for failing in stream pin; do
        SOFTGPU_FAIL=$failing gpu_tests -n 2 -- --effort light --gpu all gpu gpu.copies_once
    done
}
mpi_case full gpu/blocking-copies gpu_blocking_copies

# With no room for a staging buffer, the data goes in messages.
gpu_without_registration() {
    profile small.ini '[device soft0]' 'max_mr_size = 3M'
    gpu_tests --profile "$SCRATCH/small.ini" -n 2 --mca btl_openib_gpu_staging_bytes 64m -- \
        --effort light --gpu all --expect registration_failures modes gpu
}
mpi_case full gpu/without-registration gpu_without_registration

# gpu_under_faults PROFILE COUNTER SEED TEST...
gpu_under_faults() {
    SOFTHCA_FAULTS="seed=$3; random after=20 rate=2% count=8 ms=30" expect_success gpu_run \
        --timeout 380 --profile "$1" --hostile "$3" --mca btl_openib_stripe_threshold 32k \
        --mca btl_openib_ib_timeout 8 --mca btl_openib_link_timeout 1 -- --seed "$3" --gpu all \
        --expect "failovers,$2" gpu.reused_address traffic.messages "${@:4}"
}

# gpu_staged_under_faults PROFILE-NAME SEED TEST...
gpu_staged_under_faults() {
    gpu_under_faults "$SRC/contrib/softhca/profiles/$1.ini" gpu_staged_bytes "${@:2}"
}

# gpu_direct_under_faults TRANSPORT SEED TEST...
gpu_direct_under_faults() {
    gpu_direct_profile "transport = $1"
    [[ $1 != iwarp ]] || export OMPI_MCA_btl_openib_gpu_direct=1
    gpu_under_faults "$SCRATCH/direct.ini" gpu_registrations "${@:2}"
}

gpu_slow_tests=(gpu.many_large gpu.windows windows.model)
mpi_case quick gpu/staged-faults gpu_staged_under_faults two-rail 1
mpi_case quick gpu/direct-faults gpu_direct_under_faults infiniband 4
mpi_case full gpu/staged-faults-long --timeout 400 gpu_staged_under_faults two-rail 1 \
    "${gpu_slow_tests[@]}"
mpi_case full gpu/direct-faults-long --timeout 400 gpu_direct_under_faults infiniband 4 \
    "${gpu_slow_tests[@]}"
mpi_case full gpu/staged-faults-iwarp --timeout 400 gpu_staged_under_faults iwarp 2 \
    "${gpu_slow_tests[@]}"
mpi_case full gpu/direct-faults-iwarp --timeout 400 gpu_direct_under_faults iwarp 5 \
    "${gpu_slow_tests[@]}"

# The launcher's fence in MPI_Finalize sometimes waits for the dead rank, over any transport.
gpu_peer_survived() {
    need_series 5.0 6.0
    TEST_FLAGS=$SCRATCH expect_success mpi_run --btl --soft-gpu --with-ft ulfm -n 3 \
        --mca async_mpi_finalize 1 --mca btl_openib_reconnect_timeout 2 \
        "$BUILD/tests/mpi/mpi_tests" --gpu all survive.being_read
    expect_count 1 '^ok survive'
}
test_case full gpu/peer-survived gpu_peer_survived

gpu_cannot_copy() {
    SOFTGPU_FAIL=copy expect_failure_once '^openib: .*the GPU could not copy [0-9]+ bytes at 0x' \
        gpu_run -- --gpu leaders gpu.copies_once
    expect_failure_once '^openib: .*the GPU could not copy .*as long as its message' \
        gpu_run -- --gpu leaders gpu.overrun
}
mpi_case quick gpu/cannot-copy gpu_cannot_copy

# For CUDA builds; sites.sh runs these.
gpu_need_cuda() {
    [[ -v TEST_CUDA ]] || skip "only for a CUDA build of Open MPI"
}

gpu_cuda() {
    gpu_need_cuda
    local counted=("${gpu_staged[@]}")
    [[ $OMPI_SERIES != 4.1 ]] || counted=()
    gpu_tests "$@" --effort light "${counted[@]}"
}

gpu_cuda_on_host() {
    gpu_need_cuda
    gpu_tests --shared-memory "$@" --effort light
}
mpi_case full gpu/cuda-messages gpu_cuda --hostile 7 -n 2 -- --gpu all sizes "${gpu_semantics[@]}" \
    gpu.reductions gpu.reset
mpi_case full gpu/cuda-one-end gpu_cuda -n 2 -- --gpu leaders sizes.ping_pong modes gpu
mpi_case full gpu/cuda-displaced gpu_cuda --nodes na:1,nb:1 -n 2 -- --gpu all "${gpu_displaced[@]}"
mpi_case full gpu/cuda-threads gpu_cuda -n 2 -- --gpu all --threads threads gpu gpu.other_thread
mpi_case full gpu/cuda-pooled gpu_cuda -n 2 -- --gpu pooled --threads sizes.ping_pong modes gpu \
    gpu.other_thread gpu.reductions
mpi_case full gpu/cuda-pooled-shared-memory gpu_cuda_on_host -n 2 -- --gpu pooled modes gpu
mpi_case full gpu/cuda-windows gpu_cuda --nodes na:2,nb:1 -n 3 -- --gpu leaders gpu.windows \
    windows.model
test_case full gpu/cuda-strided-windows gpu_cuda_on_host --nodes na:2,nb:1 -n 3 -- --gpu all \
    gpu.strided_windows

# smcuda outranks the shared-memory BTL that the MTL uses. It warns where CUDA cannot pin its file.
gpu_cuda_beside_smcuda() {
    local shared_memory=sm
    [[ $OMPI_SERIES != 4.1 ]] || shared_memory=vader
    gpu_cuda_on_host --mca mtl openib --mca btl "openib,self,$shared_memory,smcuda" -n 2 \
        --mca mpi_common_cuda_register_memory 0 -- \
        --gpu all --expect-zero send_messages,ring_messages modes gpu.many_large gpu.reset
}
test_case full gpu/cuda-beside-smcuda gpu_cuda_beside_smcuda

gpu_cuda_direct() {
    gpu_need_cuda
    need_series 5.0 6.0
    [[ $TEST_CUDA != real ]] || skip "softhca cannot reach a real GPU"
    gpu_freed_memory
    gpu_direct -n 2 --mca btl_openib_gpu_cached_bytes 4g -- --gpu all gpu.registered_once
    gpu_tests --profile "$SCRATCH/direct.ini" -n 2 -- --effort light --gpu pooled \
        --expect-zero gpu_registrations gpu.reused_address
}
mpi_case full gpu/cuda-direct gpu_cuda_direct

gpu_cupy() {
    [[ ${TEST_CUDA-} == real ]] || skip "only for a real GPU (TEST_CUDA=real)"
    python3 -c 'import cupy, mpi4py' || skip "needs CuPy and mpi4py"
    expect_output '^ok managed' mpi_run --soft-gpu --timeout 280 "$@" -n 2 python3 -m mpi4py \
        "$SRC/tests/mpi/gpu_arrays.py"
}
mpi_case full gpu/cuda-cupy --timeout 300 gpu_cupy
mpi_case full gpu/cuda-cupy-shared-memory --timeout 300 gpu_cupy --shared-memory

gpu_perftest() {
    gpu_need
    expect_output '^Time hidden' mpi_run --soft-gpu -n 2 openib_perftest --tests overlap,gpu \
        --sizes 1m --seconds 0.002
    expect_count 1 '^ *1048576 +2\.0+$'
    capture mpi_run -n 2 openib_perftest --tests gpu --sizes 8
    grep -q 'needs the pretend GPU' stderr || fail "no reason given"
}
test_case full gpu/perftest gpu_perftest

gpu_is_strict() {
    gpu_need
    capture gpu_run -- --gpu leaders gpu.touch
    expect_equal 139 "$STATUS"
    SOFTGPU_BYTES_PER_SECOND=fast capture gpu_run -- contact
    grep -q '^softgpu: SOFTGPU_BYTES_PER_SECOND must be a number' stderr || fail "no reason given"
}
test_case quick gpu/pretend-gpu-is-strict gpu_is_strict

# gpu_with_modules "MODULE..." COMMAND...: as if only these modules of the kernel were loaded.
gpu_with_modules() {
    # shellcheck disable=SC2016 # for the inner shell
    unshare --map-root-user --mount bash -ec '
        for folder in /sys/module /sys/kernel/mm /proc/driver; do mount -t tmpfs none $folder; done
        for module in $1; do mkdir "/sys/module/$module"; done
        exec "${@:2}"' bash "$@"
}

# gpu_expect_constant "MODULE..." NAME VALUE
gpu_expect_constant() {
    OMPI_MCA_btl=openib expect_output ":btl_openib_$2:value:$3\$" gpu_with_modules "$1" \
        ompi_info --parsable --param btl openib --level 9
}

gpu_constants() {
    gpu_with_modules '' true || skip "needs root or user namespaces"
    export_component_path
    local cuda=false
    [[ $OMPI_SERIES == 4.1 || ! -v TEST_CUDA ]] || cuda=true
    gpu_expect_constant '' have_cuda_gdr $cuda
    gpu_expect_constant nvidia have_driver_gdr false
    gpu_expect_constant 'nvidia nvidia_peermem' have_driver_gdr true
    gpu_use_rocm PCI_P2PDMA
    gpu_expect_constant amdgpu have_driver_gdr false
    gpu_use_rocm PCI_P2PDMA DMABUF_MOVE_NOTIFY
    gpu_expect_constant amdgpu have_driver_gdr true
}
test_case quick gpu/constants gpu_constants

# Opening the pipe would block.
gpu_kernel_is_left_unread() {
    gpu_with_modules '' true || skip "needs root or user namespaces"
    mkfifo kernel-config
    allow_oversubscription
    expect_success gpu_with_modules amdgpu timeout 60 openib_run --soft --oversubscribe --stdin none \
        --mca btl_openib_gpu_kernel_config_file "$SCRATCH/kernel-config" -n 2 \
        "$BUILD/tests/mpi/mpi_tests" contact
}
test_case quick gpu/kernel-unread-without-gpu gpu_kernel_is_left_unread

gpu_cuda_constants() {
    gpu_need_cuda
    gpu_constants
}
test_case full gpu/cuda-constants gpu_cuda_constants

gpu_needs_series_5() {
    need_series 4.1
    expect_failure_once '^openib_run: --soft-gpu needs Open MPI 5.0' mpi_run --soft-gpu -n 1 true
}
test_case quick gpu/refused-on-4.1 gpu_needs_series_5
