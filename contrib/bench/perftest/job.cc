#include "contrib/bench/perftest/job.h"

#include <fmt/format.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "btl_openib/base/text.h"
#include "contrib/bench/perftest/options.h"

namespace openib::perftest {
namespace {

// Not the tag of any measured message: those start from 1.
constexpr int kControlTag = 0;

}  // namespace

int rank_in(MPI_Comm comm) {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

int size_of(MPI_Comm comm) {
    int size = 0;
    MPI_Comm_size(comm, &size);
    return size;
}

std::string host_name() {
    std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
    int length = 0;
    MPI_Get_processor_name(name.data(), &length);
    return printable(name.data());
}

void meet(const Partner& partner) { leaders_value(partner, 0); }

double leaders_value(const Partner& partner, double value) {
    double theirs = 0;
    MPI_Sendrecv(&value, 1, MPI_DOUBLE, partner.rank, kControlTag, &theirs, 1, MPI_DOUBLE,
                 partner.rank, kControlTag, partner.comm, MPI_STATUS_IGNORE);
    return partner.i_lead ? value : theirs;
}

void rest_until_all_arrive(MPI_Comm comm) {
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(comm, &barrier);
    for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), done == 0;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

void refuse(const std::string& cause) {
    if (rank_in(MPI_COMM_WORLD) == 0) fmt::print(stderr, "openib_perftest: {}\n", cause);
    MPI_Finalize();
    std::exit(kUsageError);
}

void fail(const std::string& cause) {
    fmt::print(stderr, "openib_perftest: rank {} on {}: {}\n", rank_in(MPI_COMM_WORLD), host_name(),
               cause);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    std::abort();
}

}  // namespace openib::perftest
