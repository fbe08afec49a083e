#pragma once

#include <cstdint>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/payload.h"

namespace openib::perftest {

// A window on one message of each rank, and a buffer of the same size. It comes from
// MPI_Win_create, because MPI_Win_allocate would let ranks on one host bypass the adapter. The
// partner's communicator holds these two ranks only.
class Exposed {
public:
    Exposed(const Partner& partner, size_t size, MPI_Info info = MPI_INFO_NULL)
        : memory(size, 1, partner.world_rank),
          local(size, 1, partner.world_rank),
          rank(partner.rank) {
        MPI_Win_create(memory.message(0), memory.size(), 1, info, partner.comm, &window);
    }
    Exposed(const Exposed&) = delete;
    Exposed& operator=(const Exposed&) = delete;
    ~Exposed() { MPI_Win_free(&window); }

    // Between `local` and the partner's `memory`.
    void put() const {
        MPI_Put(local.message(0), local.size(), MPI_BYTE, rank, 0, local.size(), MPI_BYTE, window);
    }
    void get() const {
        MPI_Get(local.message(0), local.size(), MPI_BYTE, rank, 0, local.size(), MPI_BYTE, window);
    }
    void fetch_and_increment() const {
        static constexpr uint64_t kOne = 1;
        MPI_Fetch_and_op(&kOne, local.message(0), MPI_UINT64_T, rank, 0, MPI_SUM, window);
    }
    void flush() const { MPI_Win_flush(rank, window); }

    const Payload memory;
    const Payload local;
    const int rank;
    MPI_Win window = MPI_WIN_NULL;
};

}  // namespace openib::perftest
