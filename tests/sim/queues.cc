#include "tests/sim/queues.h"

#include "tests/sim/queue_pair.h"

namespace openib::sim {

CompletionQueue::CompletionQueue(Context& owner, int size, void* user_context,
                                 ibv_comp_channel* events)
    : ibv_cq{} {
    context = &owner;
    channel = events;
    cq_context = user_context;
    cqe = size;
    owner.adapter->count(Counter::kLiveCqs);
}

CompletionQueue::~CompletionQueue() {
    Context::of(context).adapter->count(Counter::kLiveCqs, -1);
    if (!channel) return;
    static_cast<CompletionChannel*>(channel)->events.discard(
        [this](const ibv_cq* cq) { return cq == this; });
}

void CompletionQueue::push(const ibv_wc& completion, uint32_t send_slots, bool solicited) {
    if (std::ssize(entries_) == cqe) fail("a completion queue has overflowed");
    entries_.push_back({completion, send_slots});
    record(uint64_t{completion.qp_num} << 40 | uint64_t{completion.byte_len} << 8 |
           completion.status);
    Context::of(context).process.note_activity();
    const bool is_urgent = solicited || completion.status != IBV_WC_SUCCESS;
    if (!channel || armed_ < (is_urgent ? Armed::kForSolicited : Armed::kForAll)) return;
    armed_ = Armed::kNo;
    static_cast<CompletionChannel*>(channel)->events.push(this);
}

int CompletionQueue::poll(int room, ibv_wc* completions) {
    int count = 0;
    for (; count < room && !entries_.empty(); ++count, entries_.pop_front()) {
        const auto& [completion, send_slots] = entries_.front();
        completions[count] = completion;
        if (send_slots != 0) QueuePair::find(completion.qp_num)->free_send_slots(send_slots);
    }
    if (count != 0) Context::of(context).process.note_activity();  // there may be more
    return count;
}

void CompletionQueue::arm(bool solicited_only) {
    armed_ = std::max(armed_, solicited_only ? Armed::kForSolicited : Armed::kForAll);
}

void CompletionQueue::purge(uint32_t queue_pair) {
    std::erase_if(entries_,
                  [=](const Entry& entry) { return entry.completion.qp_num == queue_pair; });
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** refused) {
    for (; request; request = request->next) {
        if (request->num_sge != 1) fail("only receives of one piece are simulated");
        if (posted.size() == depth_) {
            *refused = request;
            return ENOMEM;
        }
        posted.push_back({request->wr_id, *request->sg_list});
    }
    return 0;
}

}  // namespace openib::sim
