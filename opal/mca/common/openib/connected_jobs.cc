#include "opal/mca/common/openib/connected_jobs.h"

#include <fmt/format.h>

#include <set>

#include "opal/mca/common/openib/runtime.h"
#include "opal/mca/common/openib/transport_watch.h"

namespace openib {
namespace {

// If a name cannot be had, the first message shows a difference.
void compare_pmls(uint32_t job) {
    static std::mutex mutex;
    static std::set<uint32_t> compared;
    if (job == OPAL_PROC_MY_NAME.jobid) return;
    const std::lock_guard hold(mutex);
    if (!compared.insert(job).second) return;
    const auto theirs = published_pml(job);
    const std::string ours = selected_pml();
    if (!theirs || ours.empty() || theirs == ours) return;
    HostLog().report(
        "other-pml",
        fmt::format("this job runs on pml/{}, and cannot be connected to job {:#x}, which runs on "
                    "pml/{}. Start both with the same btl list, or both with --mca pml ob1.",
                    ours, job, *theirs));
    Runtime::abort_job();
}

}  // namespace

void require_same_pml(std::span<ompi_proc_t*> processes) {
    for (const ompi_proc_t* process : processes) compare_pmls(process->super.proc_name.jobid);
}

void ConnectedJobs::add(const ompi_communicator_t* communicator) {
    ompi_group_t* group = communicator->c_remote_group;
    std::map<uint32_t, std::vector<ProcessName>> members;
    for (int rank = 0; rank < group->grp_proc_count; ++rank) {
        const ProcessName name = member_name(group, rank);
        if (name.job != OPAL_PROC_MY_NAME.jobid) members[name.job].push_back(name);
    }
    if (members.empty()) return;
    for (const auto& [job, names] : members) compare_pmls(job);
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
