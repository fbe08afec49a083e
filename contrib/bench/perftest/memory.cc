#include "contrib/bench/perftest/memory.h"

#include <array>
#include <fstream>
#include <stdexcept>
#include <string>

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/payload.h"

namespace openib::perftest {
namespace {

// Enough messages for a transport to treat the peer as a busy one.
constexpr int kMessagesPerPeer = 32;
constexpr size_t kMessageSize = 256;
constexpr int kAllToAllTag = 1;

// Not MPI_Alltoall, which reaches most ranks through others when messages are small.
void exchange_with_all() {
    const int rank = rank_in(MPI_COMM_WORLD);
    const int ranks = size_of(MPI_COMM_WORLD);
    for (int distance = 1; distance < ranks; ++distance) {
        const int to = (rank + distance) % ranks;
        const int from = (rank + ranks - distance) % ranks;
        const Payload out(kMessageSize, kMessagesPerPeer, rank);
        const Payload in(kMessageSize, kMessagesPerPeer, from);
        out.fill(rank);
        std::array<MPI_Request, size_t{2} * kMessagesPerPeer> requests{};
        for (int i = 0; i < kMessagesPerPeer; ++i) {
            MPI_Irecv(in.message(i), in.size(), MPI_BYTE, from, kAllToAllTag, MPI_COMM_WORLD,
                      &requests[i]);
        }
        for (int i = 0; i < kMessagesPerPeer; ++i) {
            MPI_Isend(out.message(i), out.size(), MPI_BYTE, to, kAllToAllTag, MPI_COMM_WORLD,
                      &requests[kMessagesPerPeer + i]);
        }
        MPI_Waitall(requests.size(), requests.data(), MPI_STATUSES_IGNORE);
        in.check_fill(from);
    }
}

}  // namespace

double private_mib() {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word;) {
        if (double kib = 0; word == "RssAnon:" && status >> kib) return kib / 1024;
    }
    throw std::runtime_error("/proc/self/status has no RssAnon line");
}

double measure_added_mib(double before) {
    exchange_with_all();
    MPI_Barrier(MPI_COMM_WORLD);
    double added = private_mib() - before;
    MPI_Allreduce(MPI_IN_PLACE, &added, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return added / size_of(MPI_COMM_WORLD);
}

}  // namespace openib::perftest
