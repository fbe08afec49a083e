# shellcheck shell=bash
# Buffers on the pretend GPU. Open MPI reduces in GPU memory only if it was built with CUDA.
source "$SRC/tests/lib/mpi_tests.sh"
source "$SRC/tests/lib/profiles.sh"

gpu_semantics=(modes datatypes collectives.rooted collectives.all_to_all collectives.nonblocking gpu)
gpu_staged=(--expect gpu_staged_bytes)

gpu_need() {
    [[ $OMPI_SERIES != 4.1 ]] || skip "only for Open MPI 5.0 and later"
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
    mpi_case full gpu/staged-hostile-$ranks --timeout 300 gpu_tests --hostile 2 -n 4 -- \
        --effort light --gpu $ranks "${gpu_staged[@]}" sizes "${gpu_semantics[@]}"
done
mpi_case full gpu/threads gpu_tests -n 3 -- --effort light --gpu all --threads \
    "${gpu_staged[@]}" threads modes gpu
mpi_case full gpu/least-staging gpu_tests -n 2 --mca btl_openib_gpu_staging_bytes 64k -- \
    --effort light --gpu all "${gpu_staged[@]}" modes gpu
mpi_case both gpu/absent-reader gpu_tests -n 3 --mca btl_openib_gpu_staging_bytes 1m -- \
    --gpu all gpu.absent_reader
mpi_case full gpu/shared-memory gpu_tests --shared-memory -n 2 -- --effort light --gpu leaders \
    sizes.ping_pong "${gpu_semantics[@]}"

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

# gpu_under_faults PROFILE COUNTER SEED...
gpu_under_faults() {
    local seed
    for seed in "${@:3}"; do
        SOFTHCA_FAULTS="seed=$seed; random after=20 rate=2% count=8 ms=30" expect_success gpu_run \
            --profile "$1" --hostile "$seed" --mca btl_openib_stripe_threshold 32k \
            --mca btl_openib_ib_timeout 8 --mca btl_openib_link_timeout 1 -- --seed "$seed" \
            --gpu all --expect "failovers,$2" gpu traffic.messages
    done
}
mpi_case quick gpu/staged-faults gpu_under_faults "$SRC/contrib/softhca/profiles/two-rail.ini" \
    gpu_staged_bytes 1
mpi_case full gpu/staged-faults-iwarp gpu_under_faults "$SRC/contrib/softhca/profiles/iwarp.ini" \
    gpu_staged_bytes 2 3

gpu_cannot_copy() {
    SOFTGPU_FAIL=copy expect_failure_once '^openib: .*the GPU could not copy [0-9]+ bytes at 0x' \
        gpu_run -- --gpu leaders gpu.copies_once
    expect_failure_once '^openib: .*the GPU could not copy .*as long as its message' \
        gpu_run -- --gpu leaders gpu.overrun
}
mpi_case quick gpu/cannot-copy gpu_cannot_copy

gpu_is_strict() {
    gpu_need
    capture gpu_run -- --gpu leaders gpu.touch
    expect_equal 139 "$STATUS"
    SOFTGPU_BYTES_PER_SECOND=fast capture gpu_run -- contact
    grep -q '^softgpu: SOFTGPU_BYTES_PER_SECOND must be a number' stderr || fail "no reason given"
}
test_case quick gpu/pretend-gpu-is-strict gpu_is_strict

gpu_needs_series_5() {
    need_series 4.1
    expect_failure_once '^openib_run: --soft-gpu needs Open MPI 5.0' mpi_run --soft-gpu -n 1 true
}
test_case quick gpu/refused-on-4.1 gpu_needs_series_5
