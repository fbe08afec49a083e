// One window of one process. It chooses how each operation travels: by the processor, by RDMA or in
// messages. Operations on the same bytes take effect in the order of their calls. MPI asks that
// only of accumulates, but Global Arrays relies on it.
#pragma once

#include "btl_openib/window/epochs.h"

namespace openib::window {

// Thread safe.
class Window {
public:
    // Registers the memory if it can. `deferred_lock` is common to the process's windows.
    Window(Engine& engine, DeferredLock& deferred_lock, Runner& runner, Setup setup);
    Window(const Window&) = delete;
    Window& operator=(const Window&) = delete;
    // Every rank must have called epochs().close() or abandon().
    ~Window();

    uint64_t id() const { return setup_.id; }
    const Descriptor& descriptor() const { return descriptor_; }
    // Spares the first access to each rank a round trip. Call it before any.
    void describe_all(std::vector<Descriptor> all) { targets_.descriptors = std::move(all); }

    Epochs& epochs() { return epochs_; }

    // After kOk, the operation's request comes out of take_finished() once, unless it has ended
    // already and `pending` is false. A range that only the target can check fails later.
    Status access(const Operation& operation, bool& pending);

    // The cheapest case of that: a put or get of 1 to ShortTransfers::kLargest contiguous bytes of
    // host memory, which can go by RDMA at once. Otherwise it gives false, and access() will do.
    template <Transfer::Op kOp>
    bool try_short(uint32_t rank, int64_t displacement, void* local, uint32_t size);

    Status attach(void* base, uint64_t size);
    Status detach(const void* base);

    // For a program that waits for requests: keeps them moving, and gives one that has ended.
    Request* take_finished();

    // False if the message is malformed.
    bool on_message(Peer& peer, uint8_t tag, const Header& header, ByteView body);

    static status::Entries status();

private:
    void note_place_of(const void* memory, uint64_t size);
    void register_memory();
    Status route(Target& target, const Operation& operation);
    bool locate(const Target& target, const Operation& operation, Span& where) const;
    bool suits_rdma(Target& target, const Operation& operation, const Span& where, Rights offered);
    bool must_follow_requests(Target& target, const Operation& operation, const Span& where);
    bool transfer(Target& target, const Operation& operation, const Span& where);
    bool transfer_blocks(Target& target, const Operation& operation, const Span& where);
    void transfer_block(Target& target, const Operation& whole, uint64_t local, Run remote);
    Status update_by_adapter(Target& target, const Operation& operation, const Span& where);
    Status apply_directly(Target& target, const Operation& operation, const Span& where);
    bool on_notice(Peer& peer, const Header& header, uint64_t value);
    Target* target_that_is(const Peer& peer, uint32_t rank) const;

    Engine& engine_;
    DeferredLock& deferred_lock_;
    Runner& runner_;
    const Setup setup_;
    const Messenger messenger_;
    const Pinner pinner_{engine_, setup_.gpu};

    RankState private_state_;
    Exposure memory_;
    Region* region_ = nullptr;
    Descriptor descriptor_;
    Leases leases_;
    Responder responder_;

    Targets targets_;
    Passes passes_;
    Requester requester_;
    Transfers transfers_;
    Epochs epochs_;
};

}  // namespace openib::window
