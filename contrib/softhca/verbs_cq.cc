// Verbs for completion queues and their channels.
#include "contrib/softhca/objects.h"

namespace softhca {

void add_cq_verbs(verbs_context& verbs) {
    verbs.context.ops.poll_cq = [](ibv_cq* cq, int most, ibv_wc* completions) {
        return CompletionQueue::of(cq).poll(most, completions);
    };
    verbs.context.ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
        if (solicited_only != 0 && !Context::of(cq->context).profile().solicited_arming)
            return -EOPNOTSUPP;  // negative, as MANA's provider gives it
        CompletionQueue::of(cq).arm(solicited_only != 0);
        return 0;
    };
}

}  // namespace softhca

using namespace softhca;

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
    return object_or_null([&]() -> ibv_comp_channel* {
        Context& owner = Context::of(context);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable();
        auto channel = std::make_unique<CompletionChannel>();
        channel->mailbox = owner.heap().make<CompletionMailbox>(channel->bell);
        channel->context = context;
        channel->fd = channel->bell.fd();
        ++owner.usage.channels;
        return channel.release();
    });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
    return zero_or_errno([&] {
        Context& owner = Context::of(channel->context);
        const std::lock_guard guard(owner.mutex);
        require(channel->refcnt == 0, EBUSY);
        --owner.usage.channels;
        delete static_cast<CompletionChannel*>(channel);
    });
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
    return object_or_null([&]() -> ibv_cq* {
        Context& owner = Context::of(context);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable(FaultKind::kFailCreateCq);
        require(comp_vector >= 0 && comp_vector < context->num_comp_vectors);
        require(channel == nullptr || channel->context == context);
        require(owner.usage.cqs < owner.limits().max_cq, ENOMEM);
        auto* cq = new CompletionQueue(owner, cqe, cq_context, channel);
        if (channel != nullptr) ++channel->refcnt;
        ++owner.usage.cqs;
        count(Counter::kLiveCqs);
        for (Counters* counters : {&process_counters, &owner.device_counters()}) {
            (*counters)[Counter::kCompVectorMask] |= int64_t{1} << comp_vector;
        }
        return cq;
    });
}

int ibv_resize_cq(ibv_cq* cq, int cqe) {
    return zero_or_errno([&] {
        Context& owner = Context::of(cq->context);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable();
        CompletionQueue::of(cq).resize(cqe);
    });
}

int ibv_destroy_cq(ibv_cq* cq) {
    return zero_or_errno([&] {
        Context& owner = Context::of(cq->context);
        CompletionQueue& queue = CompletionQueue::of(cq);
        auto* channel = static_cast<CompletionChannel*>(cq->channel);
        std::unique_lock guard(owner.mutex);
        require(queue.users == 0, EBUSY);
        discard_events(owner, cq);
        if (channel != nullptr) {
            channel->mailbox->discard(channel->bell, [&](ibv_cq* event) { return event == cq; });
        }
        guard.unlock();
        queue.unacknowledged.wait("ibv_destroy_cq");
        guard.lock();
        if (channel != nullptr) --channel->refcnt;
        --owner.usage.cqs;
        count(Counter::kLiveCqs, -1);
        delete &queue;
    });
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
    auto& ours = *static_cast<CompletionChannel*>(channel);
    return zero_or_minus_one([&] {
        ours.mailbox->take(ours.bell, [&](ibv_cq* event) {
            CompletionQueue::of(event).unacknowledged.add();
            *cq = event;
            *cq_context = event->cq_context;
        });
    });
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
    CompletionQueue::of(cq).unacknowledged.acknowledge(nevents);
}

}  // extern "C"
