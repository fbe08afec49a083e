#include "btl_openib/match/matcher.h"

#include <algorithm>
#include <vector>

namespace openib::match {

void Matcher::open(int (*poll)()) {
    engine.add_layer({
        .first_tag = kFirstOpcode,
        .last_tag = kLastOpcode,
        .context = this,
        .poll = poll,
        .wants_waiting_messages =
            [](void* self) { return static_cast<Matcher*>(self)->protocol.background.any(); },
        .take_waiting_messages =
            [](void* self) { return static_cast<Matcher*>(self)->match_waiting(); },
    });
}

// Nobody may poll again: completions would run into requests that the caller has let go.
void Matcher::close() {
    engine.add_layer(
        {.first_tag = kFirstOpcode, .last_tag = kLastOpcode, .poll = [] { return 0; }});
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
    // Its announcement may have woken the background thread before there was a receive.
    if (background && match_waiting()) engine.wake_background();
}

// Matches what waits in the engine. True if some of that may be left.
bool Matcher::match_waiting() {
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
