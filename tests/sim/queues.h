// Completion queues and receive queues.
#pragma once

#include "tests/sim/adapter.h"

namespace openib::sim {

struct CompletionChannel : ibv_comp_channel {
    EventFile<ibv_cq*> events;
};

class CompletionQueue : public ibv_cq {
public:
    CompletionQueue(Context& owner, int size, void* user_context, ibv_comp_channel* events);
    ~CompletionQueue();

    static CompletionQueue& of(ibv_cq* cq) { return *static_cast<CompletionQueue*>(cq); }

    // Polling the completion frees so many slots of its queue pair's send queue.
    void push(const ibv_wc& completion, uint32_t send_slots, bool solicited);
    int poll(int room, ibv_wc* completions);
    void arm(bool solicited_only);
    void purge(uint32_t queue_pair);

private:
    enum class Armed : uint8_t { kNo, kForSolicited, kForAll };

    struct Entry {
        ibv_wc completion;
        uint32_t send_slots;
    };

    std::deque<Entry> entries_;
    Armed armed_ = Armed::kNo;
};

struct Receive {
    uint64_t id;
    ibv_sge room;
};

class ReceiveQueue {
public:
    explicit ReceiveQueue(uint32_t depth) : depth_(depth) {}

    int post(ibv_recv_wr* request, ibv_recv_wr** refused);

    std::deque<Receive> posted;

private:
    uint32_t depth_;
};

struct SharedReceiveQueue : ibv_srq {
    ReceiveQueue receives;
};

}  // namespace openib::sim
