#include "opal/mca/common/openib/job_total.h"

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/error.h"

namespace openib {
namespace {

constexpr uint64_t kFanIn = 16;

uint32_t parent_of(uint32_t rank) { return (rank - 1) / kFanIn; }

unsigned depth_of(uint32_t rank) {
    unsigned depth = 0;
    for (; rank != 0; rank = parent_of(rank)) ++depth;
    return depth;
}

}  // namespace

void JobTotal::Sum::add(const Sum& more) {
    ranks += more.ranks;
    for (const CounterField& field : kCounterFields)
        counters.*field.member += more.counters.*field.member;
}

JobTotal::JobTotal(Engine& engine, const Directory& directory, Duration patience)
    : engine_(engine),
      self_(directory.self()),
      job_size_(directory.job_size()),
      patience_(patience) {
    const auto deliver = [](void* self, Peer& from, uint8_t /*tag*/, ByteView bytes) {
        static_cast<JobTotal*>(self)->on_message(from, bytes);
    };
    engine.add_layer({kJobTotalTag, kJobTotalTag, this, deliver});
}

JobTotal::~JobTotal() { engine_.remove_layer(kJobTotalTag); }

void JobTotal::on_message(Peer& from, ByteView bytes) {
    const auto sum = read_plain<Sum>(bytes);
    if (!sum || from.name.job != self_.job) return;
    const std::lock_guard hold(mutex_);
    if (from.name.rank < self_.rank) {
        dismissed_ = true;
    } else {
        sum_.add(*sum);
        children_.push_back(&from);
    }
    arrival_.notify_one();
}

void JobTotal::send(Peer& to, const Sum& sum) {
    Buffer* buffer = engine_.allocate(to, sizeof sum);
    std::memcpy(payload_of(*buffer), &sum, sizeof sum);
    engine_.send(to, buffer, kJobTotalTag, sizeof sum, nullptr);
    engine_.wake(to);
}

void JobTotal::reach_parent() {
    std::call_once(parent_sought_, [this] {
        try {
            if (self_.rank != 0) parent_ = &engine_.reach({self_.job, parent_of(self_.rank)});
        } catch (const Error&) {
            parent_ = nullptr;  // the total then says how many ranks it has
        }
    });
}

std::optional<JobSummary> JobTotal::gather(const RankSummary& own) {
    const uint64_t first_child = std::min<uint64_t>(self_.rank * kFanIn + 1, job_size_);
    const size_t children = std::min(kFanIn, job_size_ - first_child);
    const Time start = Clock::now();
    std::unique_lock hold(mutex_);
    // A rank gives up on its children before its parent gives up on it.
    arrival_.wait_until(hold, start + patience_ / (depth_of(self_.rank) + 1),
                        [&] { return children_.size() >= children; });
    sum_.add({1, own.counters});
    const Sum sum = sum_;
    hold.unlock();
    reach_parent();
    if (parent_) send(*parent_, sum);
    hold.lock();
    if (parent_) arrival_.wait_until(hold, start + patience_, [this] { return dismissed_; });
    const std::vector<Peer*> waiting = children_;
    hold.unlock();
    for (Peer* child : waiting) send(*child, {});
    if (self_.rank != 0) return std::nullopt;
    return JobSummary{self_.job, job_size_, sum.ranks, own.card.host, sum.counters, own.transport};
}

}  // namespace openib
