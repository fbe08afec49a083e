#include "contrib/bench/perftest/large.h"

#include <dlfcn.h>

#include <chrono>

#include "contrib/bench/perftest/payload.h"
#include "contrib/bench/perftest/timing.h"
#include "contrib/softgpu/softgpu.h"

namespace openib::perftest {
namespace {

constexpr int kLargeTag = 2;
constexpr double kWorkPerTransfer = 1.25;

// By the clock, so that it does not count the processor that a software adapter takes.
void compute_for(double seconds) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    while (std::chrono::steady_clock::now() < end) continue;
}

double at_both_ends(const Partner& partner, double value, MPI_Op op) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, partner.comm);
    return value;
}

// Gives the seconds spent inside MPI. The receiver is outside before the send starts.
double transfer_beside_work(const Partner& partner, void* buffer, int size, double work) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (partner.i_lead)
        MPI_Recv(nullptr, 0, MPI_BYTE, partner.rank, kLargeTag, partner.comm, MPI_STATUS_IGNORE);
    const double start = MPI_Wtime();
    if (partner.i_lead) {
        MPI_Isend(buffer, size, MPI_BYTE, partner.rank, kLargeTag, partner.comm, &request);
    } else {
        MPI_Irecv(buffer, size, MPI_BYTE, partner.rank, kLargeTag, partner.comm, &request);
        MPI_Send(nullptr, 0, MPI_BYTE, partner.rank, kLargeTag, partner.comm);
    }
    const double starting = MPI_Wtime() - start;
    compute_for(work);
    const double back = MPI_Wtime();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return starting + MPI_Wtime() - back;
}

// At the end that spends longer. `prepare` and `check` frame each message, off the clock.
template <class Prepare, class Check>
double seconds_inside_mpi(const Partner& partner, void* buffer, int size, double work,
                          double seconds, Prepare prepare, Check check) {
    return seconds_per_repetition(
               partner, seconds,
               [&](int64_t repetitions) {
                   double total = 0;
                   for (int64_t i = 0; i < repetitions; ++i) {
                       prepare();
                       meet(partner);
                       total +=
                           at_both_ends(partner, transfer_beside_work(partner, buffer, size, work),
                                        MPI_MAX) +
                           work;
                       check();
                   }
                   return total;
               }) -
           work;
}

template <class Call>
Call* pretend_gpus(const char* name) {
    auto* call = reinterpret_cast<Call*>(dlsym(RTLD_DEFAULT, name));
    if (!call) fail("the gpu test needs the pretend GPU: start it with openib_run --soft-gpu");
    return call;
}

}  // namespace

double measure_overlap(const Partner& partner, size_t size, double seconds) {
    const Payload payload(size, 1, partner.world_rank);
    uint64_t seed = 0;
    const auto inside = [&](double work) {
        return seconds_inside_mpi(
            partner, payload.message(0), payload.size(), work, seconds,
            [&] {
                if (++seed; partner.i_lead) payload.fill(seed);
            },
            [&] {
                if (!partner.i_lead) payload.check_fill(seed);
            });
    };
    const double alone = inside(0);
    return std::max(1 - inside(kWorkPerTransfer * alone) / alone, 0.0);
}

GpuTransfer measure_gpu_transfer(const Partner& partner, size_t size, double seconds) {
    const auto copy = pretend_gpus<decltype(softgpu_memcpy)>("softgpu_memcpy");
    const auto copied = pretend_gpus<decltype(softgpu_copied_bytes)>("softgpu_copied_bytes");
    const std::unique_ptr<void, decltype(&softgpu_free)> buffer(
        pretend_gpus<decltype(softgpu_malloc)>("softgpu_malloc")(size),
        pretend_gpus<decltype(softgpu_free)>("softgpu_free"));
    if (!buffer) fail("the pretend GPU has no room for the message");
    const Payload payload(size, 1, partner.world_rank);
    uint64_t messages = 0;
    const auto prepare = [&] {
        if (++messages; !partner.i_lead) return;
        payload.fill(messages);
        copy(buffer.get(), payload.message(0), size);
    };
    const auto check = [&] {
        if (partner.i_lead) return;
        copy(payload.message(0), buffer.get(), size);
        payload.check_fill(messages);
    };
    const auto before = copied();
    const double time =
        seconds_inside_mpi(partner, buffer.get(), payload.size(), 0, seconds, prepare, check);
    return {double(size) / time / 1e6,
            at_both_ends(partner, double(copied() - before), MPI_SUM) / double(messages * size)};
}

}  // namespace openib::perftest
