// Bounds the unexpected data that a process holds.
#pragma once

#include "btl_openib/match/endpoint.h"
#include "btl_openib/match/limits.h"

namespace openib::match {

// Half of the budget is shared evenly among the senders, as credit for eager messages. The other
// half is the reserve, for senders that have run out of credit. Up to half of it may be granted to
// them for good, and Loans lends the rest.
class UnexpectedBudget {
public:
    explicit UnexpectedBudget(const Limits& limits);

    InitialCredit initial_credit() const { return {share_, refund_interval_}; }

    static int64_t cost_of(size_t size) { return static_cast<int64_t>(size + kEagerOverhead); }

    // The sender's side.
    [[gnu::always_inline]] static bool spend(Endpoint& to, size_t size) {
        if ((to.credit -= cost_of(size)) >= 0) [[likely]]
            return true;
        unspend(to, size);
        return false;
    }
    static void unspend(Endpoint& to, size_t size) { to.credit += cost_of(size); }
    static bool lacks_credit(const Endpoint& to, size_t size) {
        return size <= to.eager_limit && to.credit < cost_of(size);
    }
    // False if the kCredit message is malformed.
    static bool deliver_credit(Endpoint& from, ByteView bytes);

    // The receiver's side: an eager message has been received or dropped.
    [[gnu::always_inline]] void consumed(Endpoint& from, size_t size) const {
        if ((from.until_refund -= cost_of(size)) < 0) [[unlikely]]
            refund(from, 0);
    }
    // For a sender that has run out of credit.
    void grant(Endpoint& from);
    // For an endpoint that is about to be destroyed.
    void take_back_grant(Endpoint& from);

    // Adds to the sender's credit, or takes from it even what it has spent.
    static void change_credit(Endpoint& from, int64_t by) {
        if (by != 0) from.send_control(Opcode::kCredit, by);
    }
    // Makes the next refund smaller.
    static void withhold(Endpoint& from, int64_t bytes) { from.until_refund += bytes; }

    int64_t reserve() const { return reserve_; }
    void take_reserve(int64_t bytes) { reserve_ -= bytes; }
    void return_reserve(int64_t bytes) { reserve_ += bytes; }

private:
    void refund(Endpoint& from, int64_t extra) const;

    const int64_t share_;
    const int64_t refund_interval_;
    int64_t reserve_;
    int64_t grantable_;
};

}  // namespace openib::match
