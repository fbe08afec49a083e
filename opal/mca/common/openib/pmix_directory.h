#pragma once

#include <mutex>

#include "btl_openib/base/host.h"

namespace openib {

// Cards travel in the job's modex. post and await use the service behind MPI_Publish_name, or on
// Open MPI 5.0 the launcher's events.
// Construct it and publish the card inside btl_init or mtl_init, before Open MPI's fence.
class PmixDirectory : public Directory {
public:
    PmixDirectory();

    ProcessName self() const override { return self_; }
    uint32_t job_size() const override { return job_size_; }
    uint32_t local_size() const override { return local_size_; }

    void publish_card(ByteView card) override;
    std::optional<Bytes> fetch_card(ProcessName process) override;
    std::optional<Bytes> fetch_newest_card(ProcessName process) override;

    // The server outlives a process's sessions and may serve other jobs, so a key must be one that
    // nobody ever uses again: put a card's secret in it.
    void post(ProcessName to, const std::string& key, ByteView value) override;
    void await(const std::string& key, std::function<void(std::vector<Bytes>)> arrived) override;

private:
    void start_receiving();

    ProcessName self_;
    uint32_t job_size_;
    uint32_t local_size_;
    std::string own_job_key_;
    bool fence_holds_;  // a later instance's fence can pass while a peer is between instances
    bool cards_are_collected_;
    std::once_flag receiving_;
};

bool runs_on_slurm_pmix();
// False when Open MPI runs on PMI, on a PMIx embedded in it, or under srun, whose PMIx server has
// no name service. post and await then do nothing.
bool name_service_is_available();

}  // namespace openib
