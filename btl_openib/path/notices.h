// What keeps one peer's links going: hellos, acknowledgements, credits, and the notices of rings,
// recovery, eviction and closing. They use reserved credits and queue slots, so they never wait for
// the peer to consume data, though they follow what is on the same queue pair already.
#pragma once

#include "btl_openib/path/receiver.h"
#include "btl_openib/path/send_resources.h"

namespace openib {

class Notices {
public:
    // A notice is lost if its link fails, so whoever needs an answer repeats it.
    void queue(Kind kind, ByteView body = {}, uint32_t detail = 0);
    // Drops those of this kind that have not left.
    void withdraw(Kind kind);

    void acknowledge() { ack_due_ = true; }
    // Wakes the peer, wherever it is, for an acknowledgement.
    void solicit(bool closing) {
        soliciting_ = true;
        closing_ = closing;
    }

    void pump(SendResources& resources, const Links& links, Receiver& acks);
    bool pending() const { return queued_ || soliciting_ || refused_; }
    bool quiet() const { return !queued_ && !(soliciting_ | refused_ | ack_due_); }
    bool quiet(const Receiver& acks) const { return quiet() && !acks.owes_ack(); }

    // Answers go back the way that is known to work.
    void heard_on(Link& link) { last_heard_on_ = &link; }
    void forget(const Link& link) {
        if (last_heard_on_ == &link) last_heard_on_ = nullptr;
    }
    void clear() { *this = {}; }

private:
    struct Notice {
        Kind kind;
        uint32_t detail = 0;
        Bytes body{};

        bool operator==(const Notice&) const = default;
    };

    void tell(SendResources& resources, Link& link, Receiver& acks);
    Link* link_with_room(const Links& links) const;
    bool post(SendResources& resources, Link& link, Receiver& acks, Kind kind, ByteView body = {},
              uint32_t detail = 0);

    Link* last_heard_on_ = nullptr;
    std::unique_ptr<std::vector<Notice>> queued_;  // null when there is none
    bool ack_due_ = false;
    bool soliciting_ = false;
    bool refused_ = false;  // something could not be posted
    bool closing_ = false;
};

}  // namespace openib
