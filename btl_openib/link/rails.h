// Which of a peer's links carry a large transfer, and how much of it each has earned.
#pragma once

#include <array>
#include <vector>

#include "btl_openib/fabric/remote_hosts.h"
#include "btl_openib/link/link.h"

namespace openib {

inline constexpr size_t kStripeAlignment = 4096;

// A slower rail would add little, and any error in its share would cost much.
constexpr bool is_worth_a_rail(uint32_t megabits, uint32_t fastest) {
    return uint64_t{megabits} * 4 >= fastest;
}

// Of the links that take data and pass the test; the oldest among equals. Null if there is none.
template <class Test>
Link* fastest_link(const Links& links, Test test) {
    Link* best = nullptr;
    for (const auto& link : links) {
        if (link->takes_data() && (!best || link->remote().megabits > best->remote().megabits) &&
            test(*link))
            best = link.get();
    }
    return best;
}

inline Link* fastest_link(const Links& links) {
    return fastest_link(links, [](const Link&) { return true; });
}

// Fastest first. No two share a port.
std::vector<Link*> rails_of(const Links& links);
// The rail and the further links between its two addresses, up to as many as fill it.
std::vector<Link*> queue_pairs_of(const Links& links, Link& rail);
// Those of all the rails. Any other link is spare.
std::vector<Link*> useful_links(const Links& links);

// A port's reported speed says nothing of the switches behind it. So a new rail starts with an
// eighth of what its speed would give it, and one transfer at a time is timed: a rail that keeps up
// gets more, and one that finishes late gets less. What is learnt holds for the whole remote host.
class RailShares {
public:
    explicit RailShares(RemoteHosts& hosts) : hosts_(hosts) {}

    // The bytes of each rail, in their order. With `timed`, the transfer may become the sample.
    std::array<size_t, kMaxRails> divide(const std::vector<Link*>& rails, size_t size,
                                         const void* timed);
    void note_placed(const void* transfer, const Link& link, size_t size) {
        if (transfer == sample_) [[unlikely]]
            time_piece(link, size);
    }
    void forget_sample() { sample_ = nullptr; }

private:
    struct Share {
        uint8_t local_port;
        PathHealth* health;
        size_t left;
        Duration took;
    };

    void time_piece(const Link& link, size_t size);
    void judge();

    RemoteHosts& hosts_;
    const void* sample_ = nullptr;
    Time sample_started_{};
    std::vector<Share> shares_;
};

}  // namespace openib
