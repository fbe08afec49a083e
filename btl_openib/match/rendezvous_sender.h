// Sends that wait for the receiver: rendezvous and synchronous ones.
#pragma once

#include <map>
#include <vector>

#include "btl_openib/base/queue.h"
#include "btl_openib/match/endpoint.h"
#include "btl_openib/match/limits.h"
#include "btl_openib/match/matching_lock.h"

namespace openib::match {

// Called under the matching lock, which it releases while it registers or deregisters memory.
class RendezvousSender {
public:
    RendezvousSender(const Limits& limits, const Packer& packer, MatchingLock& lock,
                     Queue<Request>& finished)
        : limits_(limits), packer_(packer), lock_(lock), finished_(finished) {}

    // Both are false if the send is over, with its outcome set. Otherwise it will be among the
    // finished.
    bool start(Endpoint& to, const Envelope& envelope, Send& send, bool synchronous, bool wakes);
    bool start_eager_synchronous(Endpoint& to, const Envelope& envelope, Send& send);

    // For a send to this process itself, which waits until take_back() gives it.
    SendId hold(Endpoint& self, Send& send) { return add(State::kEagerSynchronous, self, send); }
    Send& take_back(SendId id) { return remove(id); }
    // Null unless the send is waiting for its receiver.
    const Endpoint* awaited_by(const Send& send) const;

    // Asks the receiver, if the send is waiting for it.
    void cancel(const Send& send);
    // Ends the cancelled sends whose receivers have left without answering. No message may be on
    // its way from the engine to the protocol. False once no cancel is open.
    bool settle_cancels();

    // Each is false if the message is malformed.
    bool deliver_cancelled(Endpoint& from, ByteView bytes);
    bool deliver_clear_to_send(Endpoint& from, ByteView bytes);
    bool deliver_fin(Endpoint& from, ByteView bytes);

    // Gives how many entries it has looked at.
    size_t add_endpoints_in_use(EndpointSet& in_use) const;

    static status::Entries status();

private:
    enum class State : uint8_t {
        kFree,
        kEagerSynchronous,
        kAnnouncing,
        kAnnounced,
        kPushing,
        kPushed
    };
    struct Pending {
        State state = State::kFree;
        Send* send = nullptr;
        std::vector<void*> exposed;
        uint64_t ticket = 0;  // of its Cancel
        bool asked = false;   // that has been sent
        // While it is kPushing.
        size_t until = 0;
        bool more = false;  // a further kClearToSend will move that
        // Also while it is kAnnouncing: it need not wait for a kFin afterwards.
        bool ends = false;
    };

    // The sends whose data one endpoint has asked for, in that order. It exists while a thread is
    // packing the first, the endpoint is holding that back and will run this, or it is `starved`.
    struct Pushes : Completion {
        RendezvousSender* owner = nullptr;
        Endpoint* endpoint = nullptr;
        Queue<Request> sends;
        bool starved = true;  // only a kClearToSend will make it go on
    };

    bool announce_with_head(Endpoint& to, ReadyToSend ready, Send& send, size_t head);
    bool lose(SendId id);
    void ask_to_cancel(SendId id);
    void push(Pushes& pushes);
    static void on_room(Completion& completion);
    SendId add(State state, Endpoint& to, Send& send);
    Pending* find(const Endpoint& from, uint64_t id);
    Send& remove(SendId id);

    const Limits& limits_;
    const Packer& packer_;
    MatchingLock& lock_;
    Queue<Request>& finished_;
    LoanTable<Endpoint, Pending> pending_;  // by id; entries may move while the lock is released
    std::map<const Endpoint*, Pushes> pushes_;
    uint64_t last_ticket_ = 0;
};

}  // namespace openib::match
