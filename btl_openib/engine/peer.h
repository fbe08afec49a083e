// Another process, or this one. Outside the engine, only `name`, `is_self` and `mtl_data` may be
// touched. A process of another job is freed some time after its last release(), unless `mtl_data`
// is set.
#pragma once

#include <algorithm>
#include <memory>

#include "btl_openib/engine/connection.h"
#include "btl_openib/path/datagram_stream.h"
#include "btl_openib/path/notices.h"
#include "btl_openib/path/receiver.h"
#include "btl_openib/path/sender.h"
#include "btl_openib/path/transfer_queue.h"

namespace openib {

// A job can have 100,000 of these, so what only some of them need is allocated apart.
struct Peer : WorkItem {
    enum class State : uint8_t {
        kOpen,
        kLeaving,  // one end has said goodbye
        kClosing,  // the links are being destroyed
        kGone,     // until it comes back with a new engine
    };

    Peer(ChannelContext& context, ProcessName name, bool is_self)
        : is_self(is_self), sender(context, receiver), name(name) {}
    Peer(const Peer&) = delete;
    Peer& operator=(const Peer&) = delete;

    bool open() const { return state == State::kOpen; }
    bool connected() const { return std::ranges::any_of(links, &Link::connected); }
    bool awaits_fence() const { return std::ranges::any_of(links, &Link::awaits_fence); }
    bool has_transfers() const { return transfers && !transfers->idle(); }
    bool has_work() const { return !sender.idle() || has_transfers(); }
    bool takes_datagrams() const { return datagrams.has_address() && !too_large_for_datagrams; }
    // For completions: nothing waits to be posted, acknowledged or freed.
    bool only_transfers_wait() const {
        return open() && !is_self && transfers && !transfers->blocked() &&
               !sender.eager_for_acks() && notices.quiet(receiver);
    }
    // Changes whenever some of that work ends.
    uint32_t work_done() const {
        return sender.acknowledged() + (transfers ? transfers->pieces_finished() : 0);
    }
    // Fragments and pieces so far, in both directions.
    uint32_t traffic() const {
        return sender.next() + receiver.next() - 2 * kFirstSequence +
               (transfers ? transfers->pieces_finished() : 0);
    }
    // Changes only when the peer's process, not just its adapter, has done something.
    uint32_t stream_position() const { return receiver.next() + sender.acknowledged(); }
    DatagramStream::Channel channel() { return {sender, receiver, contact.secret}; }
    Connection& connection() {
        if (!attended) attended = std::make_unique<Connection>();
        return *attended;
    }

    const bool is_self;
    State state = State::kOpen;
    bool watched = false;  // the progress thread will look again by itself
    Receiver receiver;
    Sender sender;
    Notices notices;
    DatagramStream datagrams;
    Links links;
    Contact contact;
    std::unique_ptr<TransferQueue> transfers;  // null until the first
    std::unique_ptr<Connection> attended;      // null while it has no link and seeks none
    void* mtl_data = nullptr;  // under the matching lock; stored atomically, for the engine
    const ProcessName name;

    uint64_t previous_secret = 0;  // of its engine before a restart
    Time wanted_at{};              // when it last deserved a link, or had one
    uint32_t traffic_when_judged = 0;
    uint32_t parkings = 0;
    uint32_t users = 0;  // calls of Engine::reach that have not been released
    bool released = false;
    bool lost = false;
    bool is_closing = false;    // it has said so, and must not be paused
    bool is_suspected = false;  // it answers no heartbeats, so a link must show that it lives
    bool heard_goodbye = false;
    uint8_t goodbyes_sent = 0;             // as datagrams
    bool too_large_for_datagrams = false;  // some fragment that is kept for replay
    bool waits_for_port = false;
    bool owes_wake = false;             // once all that waits has been posted
    bool background_transfers = false;  // the progress thread must see them end
    bool counted_on_datagrams = false;
};

inline Peer& peer_of(const Link& link) { return static_cast<Peer&>(link.owner()); }

}  // namespace openib
