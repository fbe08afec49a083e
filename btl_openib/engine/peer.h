#pragma once

#include "btl_openib/channel/control.h"
#include "btl_openib/channel/sender.h"
#include "btl_openib/rma/software_atomics.h"
#include "btl_openib/rma/transfer_queue.h"

namespace openib {

// Another process, or this one. It lasts as long as the engine. Outside the engine, only `name`
// and `mtl_data` may be touched.
struct Peer : Connection {
    enum class State : uint8_t {
        kOpen,
        kLeaving,  // one end has said goodbye
        kClosing,  // the links are being destroyed
        kGone,
    };

    Peer(Resources& resources, ProcessName process, bool is_self)
        : receiver(resources.mailbox, this),
          sender(resources, receiver),
          control(resources, *this, receiver),
          software_atomics(resources, control),
          transfers(resources, *this, software_atomics, is_self),
          is_self(is_self) {
        name = process;
    }
    Peer(const Peer&) = delete;
    Peer& operator=(const Peer&) = delete;
    // The queue pairs go before the memory that they reach.
    ~Peer() { links.clear(); }

    bool open() const { return state == State::kOpen; }
    bool has_work() const { return !sender.idle() || !transfers.idle(); }
    // For completions: nothing waits to be posted, acknowledged or freed.
    bool only_transfers_wait() const {
        return open() && !is_self && !sender.eager_for_acks() && control.quiet() &&
               !transfers.blocked();
    }
    // Changes whenever some of that work ends.
    uint32_t work_done() const { return sender.acknowledged() + transfers.pieces_finished(); }

    Receiver receiver;
    Sender sender;
    Control control;
    SoftwareAtomics software_atomics;
    TransferQueue transfers;

    void* mtl_data = nullptr;  // the engine never looks at it

    const bool is_self;
    State state = State::kOpen;
    uint32_t users = 0;  // calls of Engine::reach that have not been released
    bool lost = false;
    bool heard_goodbye = false;
    bool watched = false;  // it is in Core::watched

    // The supervisor's.
    bool card_wanted = false;
    bool card_refused = false;
    bool dormant = false;  // it stopped answering while there was nothing to send
    uint32_t links_to_replace = 0;
    uint32_t done_when_served = 0;
    uint32_t done_when_watched = 0;
    Duration in_trouble_for{};
    std::optional<Time> waiting_since;  // for more rails, or for our goodbye to leave
};

}  // namespace openib
