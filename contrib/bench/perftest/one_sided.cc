#include "contrib/bench/perftest/one_sided.h"

#include <cstdint>

#include "contrib/bench/perftest/payload.h"
#include "contrib/bench/perftest/timing.h"

namespace openib::perftest {

OneSidedLatency measure_one_sided(const Partner& partner, double seconds) {
    // The target's word always holds `value`, which both ends keep. MPI_Win_allocate would let
    // ranks on one host bypass the adapter.
    uint64_t value = 0;
    const Payload exposed(sizeof value, 1, partner.world_rank);
    const Payload local(sizeof value, 1, partner.world_rank);
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(exposed.message(0), exposed.size(), 1, MPI_INFO_NULL, partner.comm, &window);
    MPI_Win_lock_all(0, window);

    const auto microseconds = [&](uint64_t step, auto operation) {
        return 1e6 * seconds_per_repetition(partner, seconds, [&](int64_t count) {
                   meet(partner);
                   const double start = MPI_Wtime();
                   for (int64_t i = 0; i < count; ++i, value += step) {
                       if (partner.i_lead) operation();
                   }
                   const double elapsed = MPI_Wtime() - start;
                   meet(partner);
                   MPI_Win_sync(window);
                   if (!partner.i_lead) exposed.check_stamp(0, value);
                   return elapsed;
               });
    };
    const auto put = [&] {
        local.stamp(0, value + 1);
        MPI_Put(local.message(0), 1, MPI_UINT64_T, partner.rank, 0, 1, MPI_UINT64_T, window);
        MPI_Win_flush(partner.rank, window);
    };
    const auto get = [&] {
        local.stamp(0, ~value);
        MPI_Get(local.message(0), 1, MPI_UINT64_T, partner.rank, 0, 1, MPI_UINT64_T, window);
        MPI_Win_flush(partner.rank, window);
        local.check_stamp(0, value);
    };
    const auto fetch_and_add = [&] {
        const uint64_t one = 1;
        MPI_Fetch_and_op(&one, local.message(0), MPI_UINT64_T, partner.rank, 0, MPI_SUM, window);
        MPI_Win_flush(partner.rank, window);
        local.check_stamp(0, value);
    };
    const OneSidedLatency latency{microseconds(1, put), microseconds(0, get),
                                  microseconds(1, fetch_and_add)};

    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return latency;
}

}  // namespace openib::perftest
