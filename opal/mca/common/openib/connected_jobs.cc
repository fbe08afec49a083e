#include "opal/mca/common/openib/connected_jobs.h"

namespace openib {

void ConnectedJobs::add(const ompi_communicator_t* communicator) {
    ompi_group_t* group = communicator->c_remote_group;
    std::map<uint32_t, std::vector<ProcessName>> members;
    for (int rank = 0; rank < group->grp_proc_count; ++rank) {
        const ProcessName name = member_name(group, rank);
        if (name.job != OPAL_PROC_MY_NAME.jobid) members[name.job].push_back(name);
    }
    if (members.empty()) return;
    {
        const std::lock_guard hold(mutex_);
        const auto [entry, is_new] = jobs_.try_emplace(communicator);
        if (!is_new) return;
        for (const auto& [job, names] : members) entry->second.push_back(job);
    }
    for (const auto& [job, names] : members) engine_.depend_on(names);
}

void ConnectedJobs::remove(const ompi_communicator_t* communicator) {
    std::unique_lock hold(mutex_);
    const auto entry = jobs_.extract(communicator);
    hold.unlock();
    if (!entry) return;
    for (const uint32_t job : entry.mapped()) engine_.part_from(job);
}

}  // namespace openib
