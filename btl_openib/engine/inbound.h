// Reads the adapters' completions and acts on them. Used under the data lock.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "btl_openib/engine/peer.h"

namespace openib {

struct Worker;

class Inbound {
public:
    // A message that can be delivered from the receive buffer that it lies in.
    struct Arrival {
        Peer* peer;
        uint8_t tag;
        ByteView bytes;
        Link* link = nullptr;
        Buffer* buffer = nullptr;
        DatagramPort* port = nullptr;  // in place of those two
        uint32_t slot = 0;
    };

    explicit Inbound(Worker& worker) : worker_(worker) {}

    // True if there are completions for handle_next().
    bool poll();
    bool has_completions() const { return next_ != count_; }
    // Polls, and copies the next message out if it is small and needs nothing but to be delivered.
    // Gives its sender, or null. The mailbox must be empty.
    Peer* take_small_message(SmallMessage& copy);
    // With `direct`, it may give a message, whose buffer goes back through finish().
    std::optional<Arrival> handle_next(bool direct);
    void finish(const Arrival& arrival);
    // Handles all completions, copying messages to the mailbox.
    void absorb();
    void absorb_ring(Peer& peer);

    // A full mailbox pauses whoever adds to it, until the application has read half.
    void pause_if_overfull(Peer& peer);
    bool has_paused() const { return !paused_.empty(); }
    void resume_all();

    // For what no correct peer sends.
    void reject(Peer& peer, Link* link, const char* what);
    void retire_adapter(Adapter& adapter, const std::string& cause);

private:
    static constexpr int kBatch = 16;

    bool refill();
    std::optional<Arrival> on_receive(const ibv_wc& completion, bool direct);
    void on_send_completion(const ibv_wc& completion);
    static void on_error(Link& link, const ibv_wc& completion);

    Worker& worker_;
    // Kept here, not on the stack, so that a nested or concurrent call goes on in order.
    std::array<ibv_wc, kBatch> batch_{};
    int next_ = 0;
    int count_ = 0;
    Adapter* source_ = nullptr;
    size_t last_polled_ = 0;
    std::vector<Peer*> paused_;
};

}  // namespace openib
