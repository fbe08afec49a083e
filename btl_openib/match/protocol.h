// MPI's matching and the eager protocol, and the way in to the rendezvous.
#pragma once

#include "btl_openib/match/awaited.h"
#include "btl_openib/match/loans.h"
#include "btl_openib/match/named_contexts.h"
#include "btl_openib/match/posted.h"
#include "btl_openib/match/rendezvous_receiver.h"
#include "btl_openib/match/rendezvous_sender.h"
#include "btl_openib/match/self.h"
#include "btl_openib/match/unexpected.h"

namespace openib::match {

// It never calls the application: requests that end wait for take_finished(), so the caller can
// complete them with no lock held and with the protocol ready for further calls.
class Protocol {
public:
    using Limits = match::Limits;

    // While is_locked(), callers must hold guard() around every other call. Those that send,
    // receive, deliver or close may release it for a while.
    Protocol(const Limits& limits, Packer packer, const bool& threaded);
    Protocol(const Protocol&) = delete;
    Protocol& operator=(const Protocol&) = delete;
    // Whatever carries the endpoints must have stopped: it may point at requests and reads.
    ~Protocol();

    std::unique_lock<SpinLock> guard() { return lock_.guard(); }
    MatchingLock& lock() { return lock_; }
    // True while `threaded` is, and from share() to unshare().
    [[gnu::always_inline]] bool is_locked() const { return lock_.is_taken(); }
    // The background thread may use the protocol only between these two. Call them without the
    // guard, and the second only while there is no background receive and that thread is kept out.
    void share() { lock_.set_shared(true); }
    void unshare();

    // True if the send is over already, and will not be among the finished. Without `wakes`, it is
    // for the caller to wake the receiver of a large message.
    bool send(Endpoint& to, const Envelope& envelope, Send& send, bool synchronous,
              bool wakes = true);
    // A send to this one may finish a receive.
    Endpoint& self() { return self_; }
    bool moves_in_background(size_t size) const { return size >= limits_.background_bytes; }

    void receive(Receive& receive);
    // The same, if nothing_unexpected().
    [[gnu::always_inline]] void post(Receive& receive) {
        receive.is_receive = true;
        posted_.add(receive);
    }
    // Does nothing if the receive has been matched.
    void cancel(Receive& receive);
    // The send ends as cancelled once its receiver has dropped it, and otherwise as usual.
    void cancel(const Send& send);
    bool settle_cancels() { return rendezvous_sender_.settle_cancels(); }

    Message* probe(const Envelope& pattern) {
        auto* message = static_cast<Message*>(unexpected_.find(pattern));
        if (message && pattern.source == kAnySource) loans_.on_found_by_wildcard(*message);
        return message;
    }
    // Hides a probed message from matching, until receive_claimed.
    void claim(Message& message);
    void receive_claimed(Message& message, Receive& receive);

    // Takes what an endpoint has brought. False if it is malformed.
    [[gnu::always_inline]] bool deliver(Endpoint& from, uint8_t opcode, ByteView bytes) {
        if (opcode != static_cast<uint8_t>(Opcode::kEager) || bytes.size() < sizeof(Envelope))
            [[unlikely]] {
            return deliver_other(from, static_cast<Opcode>(opcode), bytes);
        }
        Envelope envelope;
        std::memcpy(&envelope, bytes.data(), sizeof envelope);
        const ByteView data = bytes.subspan(sizeof envelope);
        Receive* receive = posted_.take(envelope);
        if (!receive) return deliver_unmatched(from, bytes);
        finish_eager(from, *receive, envelope, data);
        return true;
    }

    // The same on the background thread, which must keep clear of Open MPI, of shared memory and of
    // what sends use without the lock.
    enum class Delivery : uint8_t {
        kDone,
        kLeft,  // for deliver(); later messages may pass it
        kHeld,  // likewise, but the sender's later messages must wait too
        kMalformed,
    };
    Delivery deliver_in_background(Endpoint& from, uint8_t opcode, ByteView bytes);

    // While both hold, a caller may give the next kEager message straight to a receive that it
    // has not posted, and then call consumed().
    bool nothing_posted() const { return posted_.empty(); }
    bool nothing_unexpected() const { return unexpected_.empty(); }
    [[gnu::always_inline]] void consumed(Endpoint& from, size_t size) {
        budget_.consumed(from, size);
    }

    // The first is only for a caller that has found the protocol not locked.
    Request* take_finished_unlocked() { return finished_.plain.pop(); }
    Request* take_finished();

    // The context of this name. Before sending in it, announce it to the peer, and set kAliasBit.
    uint32_t context_named(const ContextName& name) { return named_contexts_.number_of(name); }
    void announce(Endpoint& to, const ContextName& name);
    // Drops the context's unexpected messages, name and aliases: its number may be used again.
    void close_context(uint32_t context);

    InitialCredit initial_credit() const { return budget_.initial_credit(); }
    // Says that this process is waiting in MPI, for which the budget may give way; see Loans. It is
    // of no use unless has_debtors(). Gives how many senders have been allowed beyond the budget.
    unsigned on_polling(Time now);
    bool has_debtors() const { return loans_.any(); }
    // The bytes that they hold, or may send, beyond it.
    int64_t overdrawn() const { return loans_.overdrawn(); }

    // Any other endpoint may be given to forget(), and then destroyed.
    EndpointSet endpoints_in_use();
    // That looks at everything that waits. After a long look this gives nothing for many calls.
    std::optional<EndpointSet> endpoints_in_use_if_due();
    void forget(Endpoint& endpoint) { budget_.take_back_grant(endpoint); }

    // Add a receive before it is started, and only while is_locked().
    BackgroundReceives background;

    // `of_receive` is what the caller can add about a Receive.
    static status::Entries status(const status::Entries& of_receive);

private:
    [[gnu::always_inline]] void finish_eager(Endpoint& from, Receive& receive,
                                             const Envelope& envelope, ByteView data,
                                             Queue<Request> Finished::*queue = &Finished::plain) {
        receive.envelope = envelope;
        receive.outcome = Outcome::kDone;
        if (data.size() <= receive.data.size && !receive.data.layout) [[likely]] {
            receive.data.size = data.size();
            copy_short(receive.data.bytes, data.data(), data.size());
        } else {
            store_unusual(receive, data);
        }
        (finished_.*queue).push(&receive);
        consumed(from, data.size());
    }

    void store_unusual(Receive& receive, ByteView data) const;
    static void on_local_completion(Completion& completion);
    void accept(Message& message, Receive& receive);
    bool deliver_other(Endpoint& from, Opcode opcode, ByteView bytes);
    bool deliver_unmatched(Endpoint& from, ByteView bytes);
    bool deliver_synchronous(Endpoint& from, ByteView bytes);
    bool deliver_ready_to_send(Endpoint& from, ByteView bytes);
    bool deliver_cancel(Endpoint& from, ByteView bytes);
    bool translate(const Endpoint& from, Envelope& envelope) const;
    bool send_to_self(const Envelope& sent, Send& send, bool synchronous);
    void finish_from_self(Send& send, Receive& receive, const Envelope& envelope);
    void store_head(Endpoint& from, Receive& receive, ByteView head);
    void keep(Message& message);
    void keep_eager(Endpoint& from, Opcode opcode, const Envelope& envelope, SendId id,
                    ByteView data);
    void keep_announced(Endpoint& from, const ReadyToSend& ready, RendezvousReceive& rendezvous,
                        ByteView head);
    void discard(Message& message);
    void buffer_admitted();

    PostedReceives posted_;
    Finished finished_;
    UnexpectedMessages unexpected_;
    MatchingLock lock_;

    const Limits limits_;
    const Packer packer_;
    UnexpectedBudget budget_{limits_};
    Loans loans_{budget_};
    SelfEndpoint self_{limits_.self, limits_.self_eager_limit};
    UnexpectedMessages claimed_;
    AwaitedMessages awaited_;
    size_t calls_until_look_ = 0;
    NamedContexts named_contexts_;
    RendezvousSender rendezvous_sender_{limits_, packer_, lock_, finished_.plain};
    RendezvousReceiver rendezvous_receiver_{packer_, lock_, finished_, background};
};

}  // namespace openib::match
