// What the connector asks of the data plane. Each call takes the data lock for a moment.
#pragma once

#include "btl_openib/connect/handshake.h"
#include "btl_openib/link/link.h"

namespace openib {

// The data plane's order for a link.
struct ConnectOrder {
    ProcessName peer;
    uint64_t secret = 0;
    Path path;
    uint64_t id = 0;
    bool optional = false;
    LinkSlot slot;
};

class LinkOwner {
public:
    enum class Verdict : uint8_t { kAdmitted, kLater, kNoRoom, kIgnored };
    enum class AttemptNews : uint8_t {
        kAsked,     // the request has left, so time is the peer's now
        kBusy,      // the peer has heard it
        kAnswered,  // the rest is our own work
    };

    virtual ~LinkOwner() = default;

    // Fills in `slot`, unless that is null because our own attempt has one already.
    virtual Verdict admit(const Handshake& request, const Path& path, LinkSlot* slot) = 0;
    // Makes a link of it, in place of the attempt with that id, if any. `heard` is the peer's
    // request or reply. False if it is no longer wanted.
    virtual bool adopt(const Handshake& heard, const LinkTerms& terms, uint64_t attempt_id,
                       const std::shared_ptr<QueuePair>& queue_pair) = 0;

    virtual void on_attempt_news(ProcessName peer, uint64_t id, AttemptNews news) = 0;
    // The peer still wants a link that we have accepted.
    virtual void on_request_repeated(ProcessName peer) = 0;
    // For an attempt or a link with this id, if there is one.
    virtual void on_failure(ProcessName peer, uint64_t id, const Failure& failure) = 0;
    virtual bool has_link(ProcessName peer, uint64_t id) = 0;
    virtual void on_goodbye(ProcessName peer, uint64_t secret, uint32_t received) = 0;
    // This host would not give another queue pair.
    virtual void on_limit() = 0;
    // The kernel has refused a verb for this peer's link, as it will refuse all others.
    virtual void on_forbidden(ProcessName peer) = 0;
    virtual void on_present(ProcessName peer, bool is_echo) = 0;
    // For a goodbye, and the steps from kHeartbeat on. `path` leads back.
    virtual void on_liveness(const Handshake& message, const Path& path) = 0;

    virtual void send_datagram(const Path& path, ByteView bytes) = 0;
};

}  // namespace openib
