// One link's flow control, in both directions. A credit is leave to send one fragment, for which
// the other end has a receive posted. Counts are running totals that wrap.
#pragma once

#include <algorithm>
#include <cstdint>

namespace openib {

class Credits {
public:
    // What data leaves unused: for a notice, and for returning credits.
    static constexpr uint16_t kReserved = 2;
    static constexpr uint16_t kLargestWindow = 128;

    explicit Credits(uint16_t window) : granted_(window), window_(window) {}

    // The sending side.
    uint16_t left() const { return static_cast<uint16_t>(granted_by_peer_ - spent_); }
    void hear(uint16_t granted) { granted_by_peer_ = granted; }
    void spend(uint16_t count = 1) { spent_ += count; }

    // The receiving side. The window is how many receives the link has now.
    uint16_t window() const { return window_; }
    uint16_t total_granted() const { return granted_; }
    void note_advertised() { advertised_ = granted_; }
    bool worth_returning() const { return granted_ != advertised_ && outstanding() <= window_ / 2; }
    uint16_t outstanding() const { return static_cast<uint16_t>(advertised_ - used_); }
    void note_used() { ++used_; }

    // For a receive that is free again. False if the window gives it up instead.
    bool renew() {
        if (surplus_ == 0) [[likely]] {
            ++granted_;
            return true;
        }
        --surplus_;
        --window_;
        return false;
    }

    uint16_t room_to_double() const {
        return surplus_ != 0 ? 0 : std::min<uint16_t>(window_, kLargestWindow - window_);
    }
    void widen(uint16_t count) {
        window_ += count;
        granted_ += count;
    }
    // Takes effect as the peer spends or returns the credits that it has.
    void narrow_to(uint16_t window) { surplus_ = window_ - std::min(window_, window); }
    uint16_t surplus() const { return surplus_; }

private:
    uint16_t spent_ = 0;
    uint16_t granted_by_peer_ = 1;  // for the hello
    uint16_t used_ = 0;
    uint16_t granted_;
    uint16_t advertised_ = 1;
    uint16_t window_;
    uint16_t surplus_ = 0;
};

}  // namespace openib
