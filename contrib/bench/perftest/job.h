#pragma once

#include <mpi.h>

#include <string>

namespace openib::perftest {

class Lockstep;

// The other end of a two-rank test. The leader starts each exchange and keeps the time.
struct Partner {
    MPI_Comm comm;
    int rank;
    int world_rank;  // for messages
    bool i_lead;
    const Lockstep* lockstep = nullptr;
};

inline Partner reversed(Partner partner) {
    partner.i_lead = !partner.i_lead;
    return partner;
}

int rank_in(MPI_Comm comm);
int size_of(MPI_Comm comm);
std::string host_name();

// Returns once both ends have called it.
void meet(const Partner& partner);

// The leader's value, at both ends.
double leaders_value(const Partner& partner, double value);

// A barrier that leaves the processor to the ranks that are still measuring.
void rest_until_all_arrive(MPI_Comm comm);

// For a request that cannot be met: all ranks call it, and one prints the cause.
[[noreturn]] void refuse(const std::string& cause);

// Prints the cause, with this rank and host, and ends the job.
[[noreturn]] void fail(const std::string& cause);

}  // namespace openib::perftest
