// Something that an operator should know about the fabric.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "btl_openib/base/clock.h"

namespace openib::health {

enum class Kind : uint8_t {
    kOutage,    // a link that worked has failed
    kRecovery,  // traffic flows again
    kDeadRail,  // two ports that should reach each other do not
    kSlowRail,  // a rail carries far less than its speed promises
    kRailBack,  // a dead or slow rail works again
    kPortDown,
    kPortUp,
    kPeerStopped,  // the peer is waited for beyond the timeout
    kLoss,         // the peer has been given up
};
inline constexpr std::array kKindNames = {"outage",    "recovery",     "dead_rail",
                                          "slow_rail", "rail_back",    "port_down",
                                          "port_up",   "peer_stopped", "loss"};

struct End {
    uint32_t job = 0;
    uint32_t rank = 0;
    std::string host{};  // empty if it could not be looked up
    std::string port{};  // empty if no one port is concerned
};

struct Event {
    Kind kind;
    End local;
    std::optional<End> remote;  // none for an event of a port
    std::string cause{};
    Duration pause{};  // since the last sign of life
    std::chrono::system_clock::time_point time = std::chrono::system_clock::now();
};

// "rank 0 on alpha (mlx5_0:1) and rank 3 on beta (mlx5_1:1)"
std::string name_both_ends(const Event& event);
// A sentence, without the time.
std::string describe(const Event& event);
// One line, with its end.
std::string to_json(const Event& event);
// As RFC 3339 has it, in the local zone.
std::string format_time(std::chrono::system_clock::time_point time);

}  // namespace openib::health
