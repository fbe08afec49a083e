// The cap on links, and who gets the next one. A slot can be given back
// on any thread.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "btl_openib/link/queue_pair.h"

namespace openib {

class PeerRecord;

class LinkSlots {
public:
    explicit LinkSlots(Domain& domain);

    // For the link to ourselves, which the budget provides for apart.
    static LinkSlot uncounted() { return std::make_shared<char>(); }

    uint32_t free() const { return cap_ - std::min(cap_, used_.load()); }
    // Links that only speed things up leave some slots for those that are needed.
    uint32_t spare() const;

    // Attempts get at most half of the slots, or two full processes could wait for each other.
    // While both attempts and requests wait, they take turns.
    bool may_connect(uint32_t waiting_requests) const {
        return free() != 0 && attempts_allowed() != 0 &&
               !(last_was_attempt_ && waiting_requests != 0);
    }
    bool may_accept() const { return free() != 0 && (last_was_attempt_ || attempts_wanted() == 0); }
    LinkSlot take(bool for_attempt);
    void note_attempt_ended() { --open_attempts_; }

    // How many more links must go than are going.
    uint32_t shortfall(uint32_t waiting_requests, uint32_t closing_links);
    void note_leaving(std::weak_ptr<void> slot);

    // The host has refused a queue pair: the cap comes down to what we have, and creeps back.
    void on_limit(Time now);
    void recover_cap(Time now);

    // The peers that wait to connect, oldest first.
    const std::deque<PeerRecord*>& line() const { return line_; }
    bool has_line() const { return !line_.empty(); }
    void join_line(PeerRecord& peer) { line_.push_back(&peer); }
    void leave_line() { line_.pop_front(); }

private:
    uint32_t attempts_allowed() const { return cap_ / 2 - std::min(cap_ / 2, open_attempts_); }
    uint32_t attempts_wanted() const { return std::min<size_t>(line_.size(), attempts_allowed()); }
    void set_cap(uint32_t cap, Time now);

    Domain& domain_;
    std::deque<PeerRecord*> line_;
    uint32_t cap_;
    std::atomic<uint32_t> used_{0};
    uint32_t open_attempts_ = 0;
    bool last_was_attempt_ = false;
    bool must_shed_ = false;
    Time cap_set_at_{};
    std::vector<std::weak_ptr<void>> leaving_;  // of links that have gone before their queue pairs
};

}  // namespace openib
