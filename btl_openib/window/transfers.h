// The origin's RDMA: puts, gets and the adapter's atomics.
#pragma once

#include "btl_openib/window/requester.h"

namespace openib::window {

class Transfers;

struct OpenTransfer : Transfer, Hook {
    Transfers* owner = nullptr;
    Target* target = nullptr;
    Request* request = nullptr;
    Region* registered = nullptr;
    uint64_t lease = 0;
    bool ended = false;
    // A small put is copied here, so that its buffer is free at once.
    std::array<std::byte, 128> copy;
};

// Every function is called with the targets' lock, which it may drop for a while. The target's lock
// must have been granted.
class Transfers {
public:
    Transfers(const Pinner& pinner, Targets& targets, Requester& requester)
        : engine_(pinner.engine), gpu_(pinner.gpu), targets_(targets), requester_(requester) {}

    // Where a transfer goes.
    struct Remote {
        uint64_t address;
        const RemoteKey& key;
        uint64_t lease = 0;  // ended with the transfer
    };

    void start(Target& target, Transfer::Op op, void* local, bool on_gpu, size_t size,
               const Remote& remote, Request* request);
    // The cheapest case of that, at `offset` in a window that is not dynamic. It never waits, and
    // does nothing if it gives false.
    [[gnu::always_inline]] bool start_short(Target& target, Transfer::Op op, void* local,
                                            uint32_t size, uint64_t offset) {
        ShortTransfers& shorts = target.shorts;
        if (!engine_.start_short(*target.peer, shorts, op, local, size,
                                 target.memory.address + offset)) [[unlikely]]
            return false;
        if (op == Transfer::Op::kGet) target.last_short_get = shorts.started();
        target.touched_by_shorts.add({offset, 0, size, 1}, op == Transfer::Op::kPut,
                                     shorts.started(), shorts.finished());
        targets_.activate(target);
        return true;
    }

    // Applies `op` to the aligned 64-bit integer at `address`, waits, and returns its old value.
    // `operand` holds two values for kCompareSwap.
    uint64_t update_word(Target& target, uint64_t address, Op op, Element element,
                         const uint64_t* operand);

    // Before a wait for several targets, so that their round trips overlap.
    void confirm(Target& target) {
        if (!target.shorts.idle()) engine_.finish_short(*target.peer, target.shorts, 0);
    }
    [[gnu::always_inline]] void await_short(Target& target, uint64_t mark) {
        if (mark == 0) return;
        while (target.shorts.finished() < mark &&
               !engine_.finish_short(*target.peer, target.shorts, mark))
            requester_.poll();
        requester_.poll_now_and_then(kWaitsPerPoll);
    }
    // For all that have been started so far.
    void await(Target& target);
    void await_all();
    // The engine does not order transfers, among themselves or with messages. So an operation on
    // `where` must wait for them if it could pass one, with another result.
    static bool conflicts(Target& target, const Span& where, bool writes) {
        return target.has_open_transfers() && search_for_conflict(target, where, writes);
    }

private:
    static constexpr unsigned kWaitsPerPoll = 16;

    static bool search_for_conflict(Target& target, const Span& where, bool writes);
    OpenTransfer& prepare(Target& target, Transfer::Op op, void* local, size_t size,
                          const Remote& remote);
    uint64_t atomic(Target& target, uint64_t address, Transfer::Op op, uint64_t operand,
                    uint64_t compare);
    static void on_end(Completion& completion);

    Engine& engine_;
    gpu::GpuMemory* gpu_;
    Targets& targets_;
    Requester& requester_;
    Pool<OpenTransfer> pool_;
    size_t in_flight_ = 0;
};

}  // namespace openib::window
