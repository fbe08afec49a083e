// The peers' side of a handshake: it lets requests in, and makes links of the queue pairs that the
// connector has connected. Each call comes from the control thread, takes the data lock, and reads
// the time for the machines that it drives.
#pragma once

#include "btl_openib/peers/closer.h"
#include "btl_openib/peers/heartbeats.h"
#include "btl_openib/peers/liveness.h"

namespace openib {

class Admission : public LinkOwner {
public:
    // The machines that a handshake concerns.
    struct Parties {
        PeerTable& peers;
        Cards& cards;
        LinkSlots& slots;
        Connector& connector;
        Eviction& eviction;
        Attempts& attempts;
        Farewells& farewells;
        Closer& closer;
        RollCall& roll_call;
        Liveness& liveness;
        Heartbeats& heartbeats;
    };

    // `catch_up` reads the adapters, and handles the events that this brings.
    Admission(const Parties& parties, std::function<void()> catch_up)
        : to_(parties), lock_(parties.peers.worker.domain().lock), catch_up_(std::move(catch_up)) {}

    Verdict admit(const Handshake& request, const Path& path, LinkSlot* slot) override;
    bool adopt(const Handshake& heard, const LinkTerms& terms, uint64_t attempt_id,
               const std::shared_ptr<QueuePair>& queue_pair) override;
    void on_attempt_news(ProcessName name, uint64_t id, AttemptNews news) override;
    void on_request_repeated(ProcessName name) override;
    void on_failure(ProcessName name, uint64_t id, const Failure& failure) override;
    bool has_link(ProcessName name, uint64_t id) override;
    void on_goodbye(ProcessName name, uint64_t secret, uint32_t received) override;
    void on_limit() override;
    void on_forbidden(ProcessName name) override;
    void on_present(ProcessName name, bool is_echo) override;
    void on_liveness(const Handshake& message, const Path& path) override;
    void send_datagram(const Path& path, ByteView bytes) override;

private:
    const Parties to_;
    DataLock& lock_;
    const std::function<void()> catch_up_;
};

}  // namespace openib
