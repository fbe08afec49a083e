// Decides when a sender that has run out of credit may go on.
#pragma once

#include <unordered_map>

#include "btl_openib/base/clock.h"
#include "btl_openib/match/budget.h"
#include "btl_openib/match/message.h"

namespace openib::match {

// Such a sender borrows from the budget's reserve: room for the message that it has announced, and
// credit for its next ones. Each of its messages that is received pays something back.
//
// When the reserve is empty, its send is blocked. But whatever this process waits for may lie
// behind that send, through any number of other ranks, and nothing here can tell. So a sender from
// which this process does not receive, although it keeps polling, may overdraw. Each time it may
// double its overdraft, after a wait in proportion to that. No send is then blocked for good, and a
// receiver that never neglects a sender for long holds little more than the budget.
//
// Used under the matching lock, which it keeps.
class Loans {
public:
    // The wait for a first overdraft, its size, and what each further millisecond of waiting buys.
    static constexpr Duration kPatience = std::chrono::milliseconds(2);
    static constexpr int64_t kFirstOverdraft = int64_t{256} << 10;
    static constexpr int64_t kBytesPerMillisecond = int64_t{1} << 20;
    // Of a longer time between two polls, the rest counts as spent outside MPI.
    static constexpr Duration kLongestPoll = std::chrono::milliseconds(1);

    explicit Loans(UnexpectedBudget& budget) : budget_(budget) {}
    Loans(const Loans&) = delete;
    Loans& operator=(const Loans&) = delete;

    // Unless this holds, only block() needs to be called.
    [[gnu::always_inline]] bool any() const { return !debtors_.empty(); }
    bool any_blocked() const { return !entitled_.empty() || !waiting_.empty(); }

    // For a message that has been kept and has `may_buffer`, in place of on_kept().
    void block(AnnouncedMessage& message);
    // A blocked message that must now be buffered, or null. Ask after each of the other calls.
    AnnouncedMessage* admit();

    void on_kept(Message& message);
    // A receive or a probe from any source has found it.
    void on_found_by_wildcard(const Message& message) { found_by_wildcard_ = &message; }
    // It is about to be received or dropped, and the budget has not been told yet.
    void on_leaving(Message& message);

    // This process is polling. Gives how many senders have just been allowed to overdraw.
    unsigned on_polling(Time now);

    int64_t overdrawn() const { return overdrawn_; }

private:
    // A sender, from its first blocked message until none of its messages since then is left.
    // While it has blocked ones, it is in `entitled_` or `waiting_`.
    struct Debtor : Hook<> {
        Endpoint* endpoint;
        List<AnnouncedMessage, AnnouncedMessage> blocked;  // the oldest first
        uint64_t first_number;  // its messages from this one on count in `held`
        int64_t held;           // what those that are left would cost as eager ones
        int64_t lent;           // credit
        int64_t unspent;        // the part of that which has not been seen to be used
        int64_t overdraft;      // the part of all it has borrowed that is beyond the budget
        int64_t leeway;         // how much more it may overdraw without waiting
        // When we last received from it: our time spent polling, and the latest message's number.
        Duration served_at;
        uint64_t served_number;

        const AnnouncedMessage* oldest_blocked() const {
            return blocked.empty() ? nullptr : &blocked.front();
        }
        int64_t next_leeway() const { return std::max(overdraft, kFirstOverdraft); }
    };

    Debtor* debtor_of(const Message& message);
    static void count(Debtor& debtor, Message& message);
    void enqueue(Debtor& debtor);
    void lend_credit(Debtor& debtor, int64_t message_cost, bool beyond_budget);
    void borrow(Debtor& debtor, int64_t bytes, bool beyond_budget);
    void repay(Debtor& debtor, int64_t bytes);
    void change_overdraft(Debtor& debtor, int64_t by);
    void settle(Debtor& debtor);
    static Duration patience_with(const Debtor& debtor, int64_t sharers);

    UnexpectedBudget& budget_;
    std::unordered_map<const Endpoint*, Debtor> debtors_;
    List<Debtor> entitled_;  // those with leeway
    List<Debtor> waiting_;   // the others, which take turns at the reserve
    int64_t overdrawn_ = 0;
    uint64_t last_number_ = 0;

    const Message* found_by_wildcard_ = nullptr;
    uint64_t oldest_by_wildcard_ = UINT64_MAX;  // of those received since the last review

    Time last_poll_;
    Duration polled_{};
    Duration reviewed_at_{};
};

}  // namespace openib::match
