// How a peer is reached, as the summary and openib_top name it.
#pragma once

#include <array>

#include "btl_openib/base/host.h"

namespace openib {

enum class PeerState : uint8_t { kKnown, kOnDatagrams, kLinked, kWithRing };
inline constexpr std::array kPeerStateNames = {"known", "datagrams", "linked", "ring"};

// A ring in either direction counts.
constexpr PeerState peer_state(bool linked, bool has_ring, bool on_datagrams) {
    if (linked) return has_ring ? PeerState::kWithRing : PeerState::kLinked;
    return on_datagrams ? PeerState::kOnDatagrams : PeerState::kKnown;
}

struct PeerSummary {
    ProcessName name;
    PeerState state = PeerState::kKnown;
    uint32_t parkings = 0;
    uint32_t retransmissions = 0;
};

}  // namespace openib
