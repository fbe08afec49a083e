// The origin's RDMA: puts, gets and the adapter's atomics.
#pragma once

#include "btl_openib/window/requester.h"

namespace openib::window {

class Transfers;

// One contiguous transfer.
struct Piece : Transfer {
    Piece* behind = nullptr;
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

    void start(Target& target, bool put, void* local, size_t size, const Remote& remote,
               Request* request);
    // The same for `local` bytes on a GPU.
    void start_on_gpu(Target& target, bool put, void* local, size_t size, const Remote& remote,
                      Request* request);

    // Applies `op` to the aligned 64-bit integer at `address`, waits, and returns its old value.
    // `operand` holds two values for kCompareSwap.
    uint64_t update_word(Target& target, uint64_t address, Op op, Element element,
                         const uint64_t* operand);

    void await(Target& target, uint64_t number) {
        requester_.wait([&] { return target.retired >= number; });
    }
    // The engine does not order transfers, among themselves or with messages. So this waits for
    // them if an operation on `where` could pass one, with another result.
    void await_conflicting(Target& target, const Span& where, bool writes);
    void await_all() {
        requester_.wait([this] { return in_flight_ == 0; });
    }

private:
    Piece& prepare(Target& target, const Remote& remote);
    Piece& prepare_borrowing(Target& target, bool put, void* local, size_t size,
                             const Remote& remote, Request* request);
    void start_in_extents(Target& target, bool put, void* local, size_t size, const Remote& remote,
                          Request* request);
    uint64_t atomic(Target& target, uint64_t address, Transfer::Op op, uint64_t operand,
                    uint64_t compare);
    static void on_end(Completion& completion);

    Engine& engine_;
    gpu::GpuMemory* gpu_;
    Targets& targets_;
    Requester& requester_;
    Pool<Piece> pool_;
    size_t in_flight_ = 0;
};

}  // namespace openib::window
