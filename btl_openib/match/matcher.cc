#include "btl_openib/match/matcher.h"

#include <algorithm>
#include <vector>

namespace openib::match {

void Matcher::open_background() {
    engine.set_stand_in([this] { return stand_in(); });
}

void Matcher::close_background() {
    engine.set_stand_in({});
    const auto guard = protocol.guard();
    protocol.background.closed = true;
}

void Matcher::post_receive(Receive& receive, Message* message) {
    const BackgroundReceives::Visit visit(protocol.background);
    const bool background =
        protocol.background.wants(receive.data.size) && receive.data.is_contiguous();
    if (background && !protocol.is_locked()) protocol.share();
    {
        const auto guard = protocol.guard();
        if (background) protocol.background.add(receive);
        message ? protocol.receive_claimed(*message, receive) : protocol.receive(receive);
    }
    // Its announcement may have woken the progress thread before there was a receive.
    if (background && stand_in()) engine.wake_stand_in();
}

// Matches what waits in the engine. True if some of that may be left.
bool Matcher::stand_in() {
    using Delivery = Protocol::Delivery;
    if (!protocol.background.any()) return false;
    if (!turn_to_poll.try_take()) return true;
    std::vector<const Peer*> held;
    const auto take = [&](Peer& peer, uint8_t tag, ByteView bytes) {
        if (tag < kFirstOpcode || std::ranges::find(held, &peer) != held.end()) return false;
        const auto guard = protocol.guard();
        const Delivery delivery = protocol.deliver_in_background(endpoint_from(peer), tag, bytes);
        if (delivery == Delivery::kMalformed) on_malformed(peer);
        if (delivery == Delivery::kHeld) held.push_back(&peer);
        return delivery == Delivery::kDone;
    };
    // The last such receive may have ended before we took the turn, and the locking with it.
    const bool again = protocol.background.any() && engine.offer_waiting(take);
    turn_to_poll.give_up();
    return again;
}

}  // namespace openib::match
