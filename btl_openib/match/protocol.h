// MPI's matching, with an eager and a rendezvous protocol.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/spin_lock.h"
#include "btl_openib/match/posted.h"
#include "btl_openib/match/route.h"
#include "btl_openib/match/unexpected.h"

namespace openib::match {

// A message that came before its receive. An eager one's data follows it in memory.
struct Message : Arrival {
    Kind kind;
    Ticket ticket;
    size_t size;
    Route* route;
    Inflow* inflow;  // for kOffer
};

// It never calls the application: requests that end wait for take_finished(), so the caller can
// complete them with no lock held and with the protocol ready for further calls.
class Protocol {
public:
    struct Limits {
        size_t unexpected_bytes = size_t{256} << 20;
        size_t job_size = 1;
        size_t first_extent = size_t{1} << 20;
        size_t largest_extent = size_t{64} << 20;
        size_t pull_window = size_t{512} << 10;
    };

    // While `threaded` is true, callers must hold guard() around every other call.
    Protocol(const Limits& limits, Packer packer, const bool& threaded);
    Protocol(const Protocol&) = delete;
    Protocol& operator=(const Protocol&) = delete;
    // No completion may run afterwards.
    ~Protocol();

    std::unique_lock<SpinLock> guard() {
        return threaded_ ? std::unique_lock(lock_) : std::unique_lock<SpinLock>();
    }

    // True if the send is over already, and will not be among the finished.
    bool send(Route& route, const Envelope& envelope, Send& send, bool synchronous);
    // For a caller that sends a kEager message by itself. False if the budget forbids it.
    [[gnu::always_inline]] static bool spend_credit(Route& route, size_t size) {
        if ((route.credit -= cost_of(size)) >= 0) [[likely]]
            return true;
        return_credit(route, size);
        return false;
    }
    static void return_credit(Route& route, size_t size) { route.credit += cost_of(size); }
    static bool lacks_credit(const Route& route, size_t size) {
        return size <= route.eager_limit && route.credit < cost_of(size);
    }

    void receive(Receive& receive);
    // The same, if nothing_unexpected().
    [[gnu::always_inline]] void post(Receive& receive) {
        receive.is_receive = true;
        posted_.add(receive);
    }
    // Does nothing if the receive has been matched.
    void cancel(Receive& receive);

    Message* probe(const Envelope& pattern) {
        return static_cast<Message*>(unexpected_.find(pattern));
    }
    // Hides a probed message from matching, until receive_claimed.
    void claim(Message& message);
    void receive_claimed(Message& message, Receive& receive);

    // Takes what a route has brought. False if it is malformed.
    [[gnu::always_inline]] bool deliver(Route& route, uint8_t kind, ByteView bytes) {
        if (kind != static_cast<uint8_t>(Kind::kEager) || bytes.size() < sizeof(Envelope))
            [[unlikely]] {
            return deliver_other(route, static_cast<Kind>(kind), bytes);
        }
        Envelope envelope;
        std::memcpy(&envelope, bytes.data(), sizeof envelope);
        const ByteView data = bytes.subspan(sizeof envelope);
        Receive* receive = posted_.take(envelope);
        if (!receive) return deliver_unmatched(route, bytes);
        finish_eager(route, *receive, envelope, data);
        return true;
    }

    // While both hold, a caller may give the next kEager message straight to a receive that it
    // has not posted, and then call consumed().
    bool nothing_posted() const { return posted_.empty(); }
    bool nothing_unexpected() const { return unexpected_.empty(); }
    [[gnu::always_inline]] void consumed(Route& route, size_t size) {
        if ((route.until_refund -= cost_of(size)) < 0) [[unlikely]]
            refund(route, 0);
    }

    Request* take_finished() { return finished_.pop(); }

    // The context of this name. Before sending in it, announce it on the route, and set kAliasBit.
    uint32_t context_named(const ContextName& name);
    void announce(Route& route, const ContextName& name);
    // Drops the context's unexpected messages, because its number may be used again.
    void close_context(uint32_t context);

    int64_t first_credit() const { return first_credit_; }
    int64_t refund_interval() const { return refund_interval_; }

private:
    struct Waiting {
        Send* send = nullptr;
        bool offered = false;
        std::vector<void*> exposed;
    };

    static int64_t cost_of(size_t size) { return static_cast<int64_t>(size + kEagerOverhead); }

    [[gnu::always_inline]] void finish_eager(Route& route, Receive& receive,
                                             const Envelope& envelope, ByteView data) {
        receive.envelope = envelope;
        receive.outcome = Outcome::kDone;
        if (data.size() <= receive.data.size && !receive.data.layout) [[likely]] {
            receive.data.size = data.size();
            copy_short(receive.data.bytes, data.data(), data.size());
        } else {
            fit(receive, data.size());
            store(receive, 0, data);
        }
        finished_.push(&receive);
        consumed(route, data.size());
    }

    // protocol.cc
    static void fit(Receive& receive, size_t size);
    void store(Receive& receive, size_t offset, ByteView data) const;
    void accept(Message& message, Receive& receive);
    bool deliver_other(Route& route, Kind kind, ByteView bytes);
    bool deliver_unmatched(Route& route, ByteView bytes);
    bool deliver_synchronous(Route& route, ByteView bytes);
    static bool translate(const Route& route, Envelope& envelope);
    Message& keep(Route& route, Kind kind, const Envelope& envelope, ByteView data);
    void refund(Route& route, int64_t extra);
    void top_up(Route& route);

    // sending.cc
    Ticket issue_ticket(Send& send, bool offered);
    Waiting* waiting_for(const Route& route, uint64_t ticket);
    bool offer(Route& route, const Envelope& envelope, Send& send);
    bool deliver_pull(Route& route, const Pull& pull);
    bool deliver_done(Route& route, Ticket ticket);
    void retire(Ticket ticket);
    static void on_departure(Completion& departure);

    // receiving.cc
    bool deliver_offer(Route& route, ByteView bytes);
    bool deliver_extent(Route& route, ByteView bytes);
    bool deliver_data(Route& route, ByteView bytes);
    void begin(Inflow& inflow, Receive& receive);
    void advance(Inflow& inflow);
    void start_read(Inflow& inflow, Read& read);
    void ask_for_more(Route& route);
    void finish_if_whole(Inflow& inflow);
    Inflow& new_inflow();
    void drop(Inflow& inflow);
    static void on_read(Completion& read);

    PostedReceives posted_;
    Queue<Request> finished_;
    UnexpectedMessages unexpected_;
    SpinLock lock_;
    const bool& threaded_;

    const Limits limits_;
    const Packer packer_;
    const int64_t first_credit_;
    const int64_t refund_interval_;
    int64_t spare_credit_;

    UnexpectedMessages claimed_;
    std::vector<Waiting> waiting_;  // by ticket
    std::vector<Ticket> free_tickets_;
    Hook inflows_{};
    std::map<ContextName, uint32_t> named_contexts_;
};

template <class Plain>
void send_control(Route& route, Kind kind, const Plain& message) {
    route.send(kind, bytes_of(message), nullptr, 0, nullptr);
}

}  // namespace openib::match
