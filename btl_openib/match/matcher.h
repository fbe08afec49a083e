// The protocol on an engine: who polls, and when the background thread matches for the application.
#pragma once

#include <thread>

#include "btl_openib/api/engine.h"
#include "btl_openib/base/turn.h"
#include "btl_openib/match/protocol.h"

namespace openib::match {

// Without threads, and with no background receive, its user calls the engine and the protocol
// directly and takes no lock. The first background receive shares the protocol with the background
// thread, and complete_locked() takes it back after the last.
class Matcher {
public:
    // Bounds how long one busy peer keeps a poll from the others.
    static constexpr int kLongestRun = 64;

    // `threaded` says whether the application's own calls can overlap.
    Matcher(Engine& engine, const Limits& limits, Packer packer, const bool& threaded)
        : engine(engine), protocol(limits, packer, threaded), threaded_(threaded) {}
    Matcher(const Matcher&) = delete;
    Matcher& operator=(const Matcher&) = delete;

    // Between these two it is a layer of the engine, and `poll`, if given, owns progress. After the
    // second, the background thread touches no request.
    void open(int (*poll)() = nullptr);
    void close();

    // All of the following are called without the protocol's lock.

    // For a receive that the caller will not wait for at once. With a `message`, it takes that one.
    // Requests may have finished afterwards.
    void post_receive(Receive& receive, Message* message = nullptr);

    // Polls the engine while protocol.is_locked(). `deliver(Peer&, uint8_t, ByteView)` gets the
    // protocol's messages, under its lock. Nothing if it is another thread's turn.
    template <class Deliver>
    std::optional<int> poll_locked(const Deliver& deliver) {
        const bool outermost = turn_to_poll.try_take();
        if (!outermost && !turn_to_poll.held_here()) {
            // The background thread may share our core.
            if (!threaded_) std::this_thread::yield();
            return std::nullopt;
        }
        const BackgroundReceives::Visit visit(protocol.background);
        Peer* sender = nullptr;
        const auto take = [&](Peer& peer, uint8_t tag, ByteView bytes) {
            if (tag < kFirstOpcode) return engine.dispatch(peer, tag, bytes);
            const auto guard = protocol.guard();
            deliver(peer, tag, bytes);
            sender = protocol.nothing_posted() ? nullptr : &peer;
        };
        int events = engine.progress(take);
        while (sender && events < kLongestRun && engine.poll_peer(*sender, take)) ++events;
        if (outermost) turn_to_poll.give_up();
        return events;
    }

    // Whether complete_locked() is due even after a poll that found nothing.
    bool may_finish_unseen() const { return protocol.background.any() || !threaded_; }

    // Gives each finished request to `complete(Request&)`, while protocol.is_locked(), and counts.
    template <class Complete>
    int complete_locked(const Complete& complete) {
        const auto take = [this] {
            const auto guard = protocol.guard();
            return protocol.take_finished();
        };
        int count = 0;
        for (; Request* request = take(); ++count) complete(*request);
        if (threaded_ || protocol.background.any() || !turn_to_poll.try_take()) return count;
        protocol.unshare();
        turn_to_poll.give_up();
        for (; Request* request = protocol.take_finished_unlocked(); ++count) complete(*request);
        return count;
    }

    Engine& engine;
    Protocol protocol;
    // While the protocol is locked, one thread at a time polls the engine and delivers, which keeps
    // the messages in order. The others do not wait for it.
    Turn turn_to_poll;

protected:
    ~Matcher() = default;

private:
    // For the background thread, under the protocol's lock.
    virtual Endpoint& endpoint_from(Peer& peer) = 0;
    virtual void on_malformed(Peer& peer) = 0;

    bool match_waiting();

    const bool& threaded_;
};

}  // namespace openib::match
