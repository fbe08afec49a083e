// The handshakes that are under way. Nothing here visits them all, because one rank may be asked
// by thousands at once. Only the control thread uses it.
#pragma once

#include "btl_openib/connect/rdmacm_carrier.h"

namespace openib {

// One handshake: an attempt of ours, or a peer's request.
struct Exchange {
    enum class Stage : uint8_t { kQueued, kCreating, kAsking, kConnecting, kAccepted };

    Stage stage = Stage::kQueued;
    ProcessName peer{};
    uint64_t secret = 0;
    LinkTerms terms{};
    uint64_t attempt_id = 0;  // also after a crossing request has taken our attempt over
    bool optional = false;
    LinkSlot slot{};
    bool admitted = false;
    bool dropped = false;
    std::shared_ptr<QueuePair> queue_pair{};
    std::shared_ptr<CmId> cm_id{};
    bool cm_is_connecting = false;
    Handshake heard{};  // the peer's request or reply
    Handshake reply{};
    Time queued_at{};
    Time asked_at{};
    Time resend_at{};
    unsigned requests_sent = 0;
};
using ExchangeRef = std::shared_ptr<Exchange>;

// Exchanges in order of a time. Each is in it at most once.
class Agenda {
public:
    void set(const ExchangeRef& exchange, Time time) {
        erase(exchange);
        places_[exchange.get()] = order_.emplace(time, exchange);
    }
    void erase(const ExchangeRef& exchange) {
        if (const auto place = places_.extract(exchange.get())) order_.erase(place.mapped());
    }
    size_t size() const { return order_.size(); }
    Time first_time() const { return order_.empty() ? kNever : order_.begin()->first; }
    ExchangeRef first() const { return order_.empty() ? nullptr : order_.begin()->second; }
    ExchangeRef take_due(Time now) {
        ExchangeRef due = first_time() <= now ? first() : nullptr;
        erase(due);
        return due;
    }

private:
    std::multimap<Time, ExchangeRef> order_;
    std::unordered_map<const Exchange*, decltype(order_)::iterator> places_;
};

// Remove an exchange before changing its peer, its terms or, while it is queued, its attempt.
class ExchangeTable {
public:
    // A request has its link slot already if it has crossed an attempt of ours.
    enum Queue : uint8_t { kRequestsWithSlots, kRequests, kAttempts };

    void add(const ExchangeRef& exchange) {
        by_id_[id_of(*exchange)] = exchange;
        by_peer_.emplace(std::pair(exchange->peer.key(), id_of(*exchange)), exchange);
        if (exchange->stage == Exchange::Stage::kQueued)
            queue_of(*exchange).set(exchange, exchange->queued_at);
    }
    void remove(const ExchangeRef& exchange) {
        dequeue(exchange);
        by_peer_.erase({exchange->peer.key(), id_of(*exchange)});
        by_id_.erase(id_of(*exchange));
    }
    void dequeue(const ExchangeRef& exchange) { queue_of(*exchange).erase(exchange); }

    // Each of these gives null if there is none.
    ExchangeRef any() const { return by_id_.empty() ? nullptr : by_id_.begin()->second; }
    ExchangeRef find(uint64_t id, bool initiator) const {
        const auto found = by_id_.find({id, initiator});
        return found == by_id_.end() ? nullptr : found->second;
    }
    template <class Test>
    ExchangeRef find_with(ProcessName peer, Test test) const {
        for (auto at = by_peer_.lower_bound({peer.key(), {}});
             at != by_peer_.end() && at->second->peer == peer; ++at) {
            if (test(*at->second)) return at->second;
        }
        return nullptr;
    }

    // Of those queued for the ports that can take another command: the oldest, and their number.
    std::pair<ExchangeRef, size_t> startable(Queue queue) const {
        // Enough to keep an adapter busy. An attempt that waits here can still merge with a
        // request.
        constexpr unsigned kMostCommands = 2;
        ExchangeRef oldest;
        size_t count = 0;
        for (const auto& [port, queued] : queues_[queue]) {
            if (commands_[port] >= kMostCommands) continue;
            count += queued.size();
            if (queued.first_time() < (oldest ? oldest->queued_at : kNever))
                oldest = queued.first();
        }
        return {oldest, count};
    }
    void begin_command(uint8_t port) { ++commands_[port]; }
    void end_command(uint8_t port) { --commands_[port]; }

private:
    using Id = std::pair<uint64_t, bool>;  // the link's, and whether we ask

    static Id id_of(const Exchange& exchange) {
        return {exchange.terms.id, exchange.terms.initiator};
    }
    Agenda& queue_of(const Exchange& exchange) {
        const Queue of_request = exchange.attempt_id != 0 ? kRequestsWithSlots : kRequests;
        return queues_[exchange.terms.initiator ? kAttempts : of_request]
                      [exchange.terms.path.local_port];
    }

    std::map<Id, ExchangeRef> by_id_;
    std::map<std::pair<uint64_t, Id>, ExchangeRef> by_peer_;
    std::array<std::map<uint8_t, Agenda>, 3> queues_;  // by port
    std::array<unsigned, kMaxPorts> commands_{};       // under way, or waiting for a helper thread
};

}  // namespace openib
