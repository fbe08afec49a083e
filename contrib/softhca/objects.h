// The owner's side of the simpler verbs objects. They are made and destroyed, and their counts of
// users change, under the context's mutex.
#pragma once

#include "contrib/softhca/context.h"

namespace softhca {

struct ProtectionDomain : ibv_pd {
    int users = 0;
    static ProtectionDomain& of(ibv_pd* pd) { return *static_cast<ProtectionDomain*>(pd); }
};

struct AddressHandle : ibv_ah {
    ibv_ah_attr attr;
    std::shared_ptr<bool> destroyed{};  // for the requests that name it
};

struct CompletionChannel : ibv_comp_channel {
    Bell bell;
    Heap::Owned<CompletionMailbox> mailbox;
};

class CompletionQueue : public ibv_cq {
public:
    CompletionQueue(Context& owner, int entries, void* user_context, ibv_comp_channel* events);
    static CompletionQueue& of(ibv_cq* cq) { return *static_cast<CompletionQueue*>(cq); }

    SharedCq& shared() { return *shared_; }
    void resize(int entries);
    // Takes back the completions of a queue pair that is being reset or destroyed.
    void purge(uint32_t qp_number);
    // These two need no lock.
    int poll(int most, ibv_wc* completions);
    void arm(bool solicited_only);

    int users = 0;
    Unacknowledged unacknowledged;

private:
    Context& owner_;
    std::mutex consumer_;
    Heap::Owned<SharedCq> shared_;
    Heap::Owned<Completion> entries_;
    Pin pin_;
};

class Receives {
public:
    Receives(Heap& heap, uint32_t domain, uint32_t capacity, uint32_t max_entries);
    ReceiveQueue& shared() { return *shared_; }
    // Needs no lock. Returns 0 or an errno value.
    int post(ibv_recv_wr* request, ibv_recv_wr** bad);

private:
    std::mutex producer_;
    Heap::Owned<ReceiveQueue> shared_;
    Heap::Owned<char> ring_;
};

struct SharedReceiveQueue : ibv_srq {
    SharedReceiveQueue(Context& owner, uint32_t domain, const ibv_srq_attr& attr)
        : ibv_srq{},
          pin(owner.pins(), Pinned::kQueue,
              owner.profile().queue_memory.of_srq(attr, owner.limits().max_srq_wr)),
          receives(owner.heap(), domain, attr.max_wr, attr.max_sge) {}
    static SharedReceiveQueue& of(ibv_srq* srq) { return *static_cast<SharedReceiveQueue*>(srq); }

    Pin pin;
    Receives receives;
    int users = 0;
    Unacknowledged unacknowledged;
};

// Drops the unread asynchronous events of a CQ, SRQ or queue pair.
void discard_events(Context& context, const void* object);

}  // namespace softhca
