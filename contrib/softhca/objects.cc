#include "contrib/softhca/objects.h"

namespace softhca {

CompletionQueue::CompletionQueue(Context& owner, int entries, void* user_context,
                                 ibv_comp_channel* events)
    : ibv_cq{}, owner_(owner), shared_(owner.heap().make<SharedCq>()) {
    context = owner.handle();
    channel = events;
    cq_context = user_context;
    shared_->handle = this;
    if (events != nullptr)
        shared_->channel = static_cast<CompletionChannel*>(events)->mailbox.get();
    resize(entries);
}

void CompletionQueue::resize(int entries) {
    require(entries >= 1 && entries <= owner_.limits().max_cqe);
    Pin pin(owner_.pins(), Pinned::kQueue, owner_.profile().queue_memory.of_cq(entries));
    const uint32_t slots = std::bit_ceil<uint32_t>(entries);
    Heap::Owned<Completion> fresh = owner_.heap().reserve<Completion>(slots);
    const std::lock_guard consuming(consumer_);
    const std::lock_guard producing(shared_->lock);
    require(shared_->tail - shared_->head <= static_cast<uint32_t>(entries));
    for (uint32_t position = shared_->head; position != shared_->tail; ++position) {
        const Completion& from = entries_.get()[position & shared_->mask];
        Completion& to = fresh.get()[position & (slots - 1)];
        to.wc = from.wc;
        to.retired = from.retired.get();
        to.slots = from.slots;
    }
    entries_ = std::move(fresh);
    pin_ = std::move(pin);
    shared_->entries = entries_.get();
    shared_->mask = slots - 1;
    shared_->capacity = cqe = entries;
}

void CompletionQueue::purge(uint32_t qp_number) {
    const std::lock_guard consuming(consumer_);
    // The survivors close up towards the tail, which leaves the producers undisturbed.
    const uint32_t head = shared_->head;
    uint32_t kept = shared_->tail;
    for (uint32_t position = kept; position != head;) {
        const Completion& from = entries_.get()[--position & shared_->mask];
        if (from.wc.qp_num == qp_number) {
            *from.retired += from.slots;
            continue;
        }
        Completion& to = entries_.get()[--kept & shared_->mask];
        to.wc = from.wc;
        to.retired = from.retired.get();
        to.slots = from.slots;
    }
    shared_->head = kept;
}

int CompletionQueue::poll(int most, ibv_wc* completions) {
    count(Counter::kPolls);
    owner_.catch_up();
    SharedCq& queue = *shared_;
    if (queue.head.load(std::memory_order_relaxed) == queue.tail.load(std::memory_order_relaxed)) {
        return queue.overrun.load(std::memory_order_relaxed) ? -EOVERFLOW : 0;
    }
    const std::lock_guard consuming(consumer_);
    uint32_t head = queue.head.load(std::memory_order_relaxed);
    const uint32_t tail = queue.tail.load(std::memory_order_acquire);
    int taken = 0;
    for (; taken < most && head != tail; ++taken, ++head) {
        const Completion& entry = entries_.get()[head & queue.mask];
        completions[taken] = entry.wc;
        *entry.retired += entry.slots;
    }
    queue.head.store(head, std::memory_order_release);
    count(Counter::kCompletions, taken);
    return taken;
}

void CompletionQueue::arm(bool solicited_only) {
    const std::lock_guard guard(shared_->lock);
    shared_->armed = std::max(shared_->armed, solicited_only ? Armed::kSolicited : Armed::kAll);
}

Receives::Receives(Heap& heap, uint32_t domain, uint32_t capacity, uint32_t max_entries)
    : shared_(heap.make<ReceiveQueue>()) {
    const uint32_t slots = std::bit_ceil(capacity);
    shared_->domain = domain;
    shared_->capacity = capacity;
    shared_->max_entries = max_entries;
    shared_->mask = slots - 1;
    ring_ = heap.reserve<char>(slots * shared_->stride());
    shared_->ring = ring_.get();
}

int Receives::post(ibv_recv_wr* request, ibv_recv_wr** bad) {
    const std::lock_guard guard(producer_);
    ReceiveQueue& queue = *shared_;
    const uint32_t first = queue.tail.load(std::memory_order_relaxed);
    uint32_t tail = first;
    int error = 0;
    for (; request != nullptr; request = request->next) {
        if (tail - queue.retired >= queue.capacity) error = ENOMEM;
        if (static_cast<uint32_t>(request->num_sge) > queue.max_entries) error = EINVAL;
        if (error != 0) {
            *bad = request;
            break;
        }
        Receive& receive = queue.at(tail++);
        receive.id = request->wr_id;
        receive.entry_count = request->num_sge;
        std::copy_n(request->sg_list, request->num_sge, receive.entries());
    }
    queue.tail = tail;
    count(Counter::kReceives, tail - first);
    return error;
}

}  // namespace softhca
