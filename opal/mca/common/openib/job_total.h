// Adds up the ranks' counters at the end of a job.
//
// They travel up a tree of the engine's own messages, because MPI has already shut down and not
// every launcher has a name service. Each wait is bounded, so a rank that takes no part only makes
// the total a partial one.
#pragma once

#include <condition_variable>
#include <mutex>

#include "btl_openib/api/engine.h"
#include "opal/mca/common/openib/summary.h"

namespace openib {

// Its handler ignores an empty message, which openib_perftest sends to try a path.
inline constexpr uint8_t kJobTotalTag = 0xff;

class JobTotal {
public:
    JobTotal(Engine& engine, const Directory& directory, Duration patience);
    JobTotal(const JobTotal&) = delete;
    JobTotal& operator=(const JobTotal&) = delete;
    ~JobTotal();

    // Fetches its address. Open MPI 5.0 may have left the launcher by the time of gather().
    void reach_parent();

    // Only rank 0 gets it. No rank returns before all have called, so none sees its peers leave
    // before it has counted them.
    std::optional<JobSummary> gather(const RankSummary& own);

private:
    struct Sum {
        void add(const Sum& more);

        uint64_t ranks = 0;
        Counters counters;
    };

    void on_message(Peer& from, ByteView bytes);
    void send(Peer& to, const Sum& sum);

    Engine& engine_;
    const ProcessName self_;
    const uint32_t job_size_;
    const Duration patience_;

    std::once_flag parent_sought_;
    Peer* parent_ = nullptr;

    std::mutex mutex_;
    std::condition_variable arrival_;
    Sum sum_;
    std::vector<Peer*> children_;  // those that have reported
    bool dismissed_ = false;
};

}  // namespace openib
