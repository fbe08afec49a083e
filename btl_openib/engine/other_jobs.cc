// Which processes of another job get heartbeats.
#include <thread>

#include "btl_openib/base/error.h"
#include "btl_openib/engine/engine.h"

namespace openib {
namespace {

constexpr size_t kMostWatchedInAJob = 8;
constexpr Duration kLookForAnswersEvery = std::chrono::microseconds(200);

}  // namespace

// A launcher ends its whole job when one process dies, so a few stand for all. Our ranks share them
// out, which also finds a dead host before that launcher has.
void Engine::depend_on(std::span<const ProcessName> members) {
    const uint32_t number = members.front().job;
    std::unique_lock hold(worker_.lock);
    Heartbeats::Job& job = worker_.heartbeats.job(number);
    const auto watch = [&](ProcessName member) {
        if (!job.ranks_tried.insert(member.rank).second) return;
        hold.unlock();
        Peer* peer = nullptr;
        try {
            peer = &reach(member);
        } catch (const Error& error) {  // another transport has it
            process_.trace(error.what());
        }
        hold.lock();
        if (peer) worker_.heartbeats.start(*peer);
    };
    const auto await_answers = [&] {
        while (worker_.heartbeats.awaits_first_answers(number, Clock::now()))
            worker_.lock.without([] { std::this_thread::sleep_for(kLookForAnswersEvery); });
    };

    if (job.dependents++ == 0) {
        const size_t own_size = std::max(process_.host.directory.job_size(), 1U);
        const size_t share = (members.size() + own_size - 1) / own_size;
        const size_t count = std::min(share, kMostWatchedInAJob);
        for (size_t index = 0; index < count; ++index)
            watch(members[(process_.name.rank * share + index * share / count) % members.size()]);
    }
    await_answers();
    // Under fault tolerance at either end, each death counts by itself.
    if (!job.outlives_ranks && process_.config.wait_for_stopped) return;
    for (const ProcessName member : members) watch(member);
    await_answers();
}

void Engine::part_from(uint32_t job) {
    std::unique_lock hold(worker_.lock);
    if (--worker_.heartbeats.job(job).dependents != 0) return;
    const std::vector<Peer*> watched = worker_.heartbeats.stop(job);
    hold.unlock();
    for (Peer* peer : watched) release(*peer);
}

}  // namespace openib
