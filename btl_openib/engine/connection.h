// What the progress thread keeps about a peer that has links, seeks one, or is in trouble.
#pragma once

#include <optional>
#include <vector>

#include "btl_openib/base/clock.h"
#include "btl_openib/fabric/paths.h"
#include "btl_openib/link/failure.h"

namespace openib {

// A handshake of ours, as the data plane sees it.
struct OpenDial {
    enum class Turn : uint8_t { kOurs, kPeers, kPeerIsBusy };

    uint64_t id;
    Path path;
    bool optional;
    Time placed_at;
    Turn turn = Turn::kOurs;
    Time news_at{};
};

struct Fault {
    Path path;
    Failure failure;
    bool ended_a_link = false;
};

// Paces something that is repeated until it works.
struct BackOff {
    bool is_due(Time now) const { return now >= next; }
    void note(Time now, Duration first, Duration longest) {
        next = now + doubled(first, times++, longest);
    }

    Time next{};
    unsigned times = 0;
};

// Calls to a silent peer; see stopped_peers.h.
struct RollCall {
    Time next{};
    uint8_t calls = 0;
    uint8_t answers = 0;
    uint8_t echoes = 0;
    bool awaits_answer = false;
    bool awaits_echo = false;
};

struct Connection {
    // Keeps the first. A link's cause is known later than that of the dial that follows it, and a
    // limit explains more than anything else.
    void note_fault(const Path& path, const Failure& failure, bool ended_a_link = false) {
        if (!first_fault || failure.is_limit() || ended_a_link > first_fault->ended_a_link)
            first_fault = Fault{path, failure, ended_a_link};
    }

    // The search for a link.
    std::vector<OpenDial> dials;
    Time seeking_since = kNever;
    Time asked_again_at{};  // by the peer, for a link that we have accepted
    BackOff dialling;
    BackOff pinging;
    Time rails_wanted_until{};
    bool other_path_answers = false;
    bool invited = false;
    bool waits_for_slot = false;

    // Its card.
    bool fetching_card = false;
    BackOff fetching;
    std::vector<std::pair<uint8_t, CardPort>> changed_ports;  // since it was published

    // Trouble.
    std::optional<Fault> first_fault;
    Duration in_trouble_for{};
    Time looked_at{};
    Time watch_at{};
    Time stranded_since = kNever;
    uint32_t done_when_served = 0;
    uint32_t done_when_watched = 0;
    uint64_t links_to_replace = 0;
    bool takes_detours = false;  // until its next link
    bool links_at_rest = false;
    bool dormant = false;  // it stopped answering while there was nothing to send

    // A peer that may be stopped.
    RollCall roll_call;
    Duration unacknowledged_for{};
    bool wait_was_told = false;

    // Parking.
    uint32_t traffic_when_seen = 0;
    Time active_at{};
    Time spared_until{};  // it has turned a request down

    // Its ring here, and ours there.
    int32_t small_messages = 0;
    Time earned_ring_at{};
    uint64_t newest_offer = 0;
    bool awaits_mirror = false;

    // Closing.
    Time parting_since = kNever;
    uint64_t next_secret = 0;  // of the engine that has taken its place
};

}  // namespace openib
