// What keeps one peer's channel going: hellos, acknowledgements, credits, and the notices of
// recovery and closing. They use reserved credits and queue slots, so they never wait behind data.
#pragma once

#include "btl_openib/channel/receiver.h"
#include "btl_openib/connect/connection.h"

namespace openib {

class Control {
public:
    Control(Resources& resources, Connection& connection, Receiver& acks)
        : resources_(resources), connection_(connection), acks_(acks) {}

    // A notice is lost if its link fails, so whoever needs an answer repeats it.
    template <class Plain>
    void notify(Kind kind, const Plain& body) {
        static_assert(sizeof body <= kLargestBody);
        queue(kind, bytes_of(body));
    }
    void say_goodbye() { queue(Kind::kGoodbye, {}); }

    // `closing` peers get their acknowledgement even while the application is behind.
    void acknowledge(bool closing);
    // Wakes the peer, wherever it is, for an acknowledgement.
    void solicit(bool closing);

    void pump();
    bool pending() const { return !notices_.empty() || soliciting_ || refused_; }
    bool quiet() const { return !pending() && !ack_due_ && !acks_.owes_ack(); }
    bool withholds_ack() const { return withholding_; }

    // Answers go back the way that is known to work.
    void heard_on(Link& link) { last_heard_on_ = &link; }
    void forget(const Link& link);
    void clear();

private:
    static constexpr size_t kLargestBody = sizeof(RingOffer);

    struct Notice {
        Kind kind;
        uint8_t size;
        std::array<std::byte, kLargestBody> body;

        bool operator==(const Notice&) const = default;
    };

    void queue(Kind kind, ByteView body);
    void greet(Link& link);
    Link* link_with_room() const;
    bool post(Link& link, Kind kind, ByteView body);

    Resources& resources_;
    Connection& connection_;
    Receiver& acks_;
    Link* last_heard_on_ = nullptr;
    std::vector<Notice> notices_;
    bool ack_due_ = false;
    bool soliciting_ = false;
    bool withholding_ = false;
    bool refused_ = false;  // something could not be posted
    bool closing_ = false;
    bool peer_is_closing_ = false;
};

}  // namespace openib
