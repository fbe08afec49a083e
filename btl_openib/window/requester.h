// The origin's messages: sends requests, takes their replies, and waits.
#pragma once

#include "btl_openib/memory/loans.h"
#include "btl_openib/window/passes.h"

namespace openib::window {

// A part of a reply. The last part of each also stands for the request that it answers.
struct Expected : Hook {
    Cursor result;
    std::shared_ptr<const Layout> layout;  // the application may free its datatype meanwhile
    Request* request = nullptr;
    uint32_t size = 0;
    uint32_t access_bit = 0;  // in the reply's mask
    bool ends_reply = false;
    size_t cost = 0;  // of the requests that the reply confirms
};

// Every function is called with the targets' lock, and those that wait drop it meanwhile.
class Requester {
public:
    Requester(const Messenger& messenger, Runner& runner, Targets& targets, Passes& passes);

    // The most bytes of one access.
    size_t room() const { return room_; }

    // Sends an operation, whose target's addresses count from the window's base. With `may_hold`,
    // a small one stays here to share a message with the deferred lock and the unlock.
    void send(Target& target, const Operation& operation, const Span& where, bool may_hold);

    // Sends a request, with the deferred lock and the held accesses if there are any. The lock
    // must not be kRequested.
    void ask(Target& target, uint32_t flags = 0);
    // Asks unless all that was sent will be answered. Returns the reply to wait for.
    uint64_t confirm(Target& target) {
        if (target.unconfirmed != 0 || target.lock == LockState::kDeferred) ask(target);
        return target.asked;
    }
    // Whether an operation on `where` could pass one of our requests, with another result.
    static bool conflicts(Target& target, const Span& where, bool writes) {
        return target.has_open_requests() &&
               target.requested.conflicts(where, writes, target.answered);
    }
    // The target's answer; an empty one if it is lost.
    template <class Answer>
    Answer query(Target& target, const LoanRequest& query);

    // False if the reply is malformed.
    bool on_reply(Target& target, uint32_t refused, ByteView body);

    void notify(Target& target, Notice notice, uint64_t value = 0) {
        if (!target.lost && !messenger_.notify(*target.peer, notice, value)) lose(target);
    }

    // Wakes the targets whose replies are late, in case they are outside MPI.
    void wake_late_targets();

    template <class Done>
    [[gnu::always_inline]] void wait(Done done) {
        for (unsigned polls = 1; !done(); ++polls) {
            if (polls % kPollsPerClock == 0) [[unlikely]]
                wake_late_targets();
            poll();
        }
    }

    void poll() {
        unpolled_ = 0;
        targets_.lock.unlock();
        runner_.poll();
        targets_.lock.lock();
    }

    // A program may spin on calls that need no poll, while other ranks wait for its messages.
    void poll_now_and_then(unsigned calls_per_poll = 4) {
        if (++unpolled_ >= calls_per_poll) poll();
    }

    void await_reply(Target& target, uint64_t number) {
        wait([&] { return target.answered >= number; });
    }

    void await_grant(Target& target) {
        wait([&] { return target.lock != LockState::kRequested; });
    }

private:
    static constexpr unsigned kPollsPerClock = 8;

    struct Part {
        AccessHeader header;
        const WireRun* runs;
        Cursor& origin;
        Cursor& result;
        Request* request;
    };

    void send_in_parts(Target& target, const Operation& operation, const Span& where,
                       bool may_hold);
    void send_part(Target& target, const Part& part, bool may_hold);
    static void note(Target& target, const Part& part);
    void make_way(Target& target);
    void expect(Target& target, const Part& part, size_t index);
    Expected& expect_nothing(Target& target);
    uint32_t with_lock(Target& target, uint32_t flags);
    template <class Fill>
    void transmit(Target& target, uint32_t flags, size_t size, size_t fetched, Fill&& fill);
    void retire_first(Target& target, Status status);
    void lose(Target& target);

    const Messenger& messenger_;
    Runner& runner_;
    Targets& targets_;
    Passes& passes_;
    const size_t room_;
    Pool<Expected> pool_;
    unsigned unpolled_ = 0;
    size_t in_flight_ = 0;  // the cost of all requests that are not known to have been served

    // Accesses for the one target whose lock is deferred.
    Target* held_for_ = nullptr;
    size_t held_count_ = 0;
    size_t held_size_ = 0;
    size_t held_fetched_ = 0;
    alignas(8) std::array<std::byte, 1024> held_;
};

}  // namespace openib::window
