// Reads the adapters' completions and acts on them. Used under the engine's lock.
#pragma once

#include "btl_openib/engine/core.h"

namespace openib {

class Inbound {
public:
    // A message that can be delivered from the receive buffer that it lies in.
    struct Arrival {
        Link* link;
        Buffer* buffer;
        uint8_t tag;
        ByteView bytes;
    };

    explicit Inbound(Core& core) : core_(core) {}

    // True if there are completions for handle_next().
    bool poll() { return has_completions() || refill(); }
    bool has_completions() const { return next_ != count_; }
    // With `direct`, it may give a message, whose buffer goes back through finish().
    std::optional<Arrival> handle_next(bool direct);
    void finish(const Arrival& arrival);

    // Handles all completions, copying messages to the mailbox.
    void absorb();
    void absorb_ring(Peer& peer);
    void on_fence(Peer& peer, uint64_t link_id, bool is_answer);
    // For a sequence that no correct peer sends.
    void reject(Peer& peer, Link* link, const char* what);

private:
    bool refill();
    void on_send_completion(const ibv_wc& completion);
    void on_error(Link& link, const ibv_wc& completion);
    // These are in inbound_fragments.cc. They give false for a malformed fragment.
    bool on_fragment(Link& link, ByteView fragment, bool direct, bool& deliver);
    bool on_numbered(Peer& peer, const FragmentHeader& header, ByteView payload, bool direct,
                     bool& deliver);
    bool on_notice(Peer& peer, Link& link, Kind kind, ByteView body);
    bool on_hello(Peer& peer, Link& link, const Hello& hello);

    static constexpr int kBatch = 16;

    Core& core_;
    // Kept here, not on the stack, so that a nested or concurrent call goes on in order.
    std::array<ibv_wc, kBatch> batch_{};
    int next_ = 0;
    int count_ = 0;
    DeviceQueues* source_ = nullptr;
    size_t first_device_ = 0;
};

inline Peer& peer_of(const Link& link) { return static_cast<Peer&>(link.owner); }

}  // namespace openib
