#include "btl_openib/connect/connector.h"

#include <algorithm>

namespace openib {
namespace {

using Step = Handshake::Step;
using Stage = Exchange::Stage;
using AttemptNews = LinkOwner::AttemptNews;

constexpr Duration kFirstResend = std::chrono::milliseconds(20);
// Requests of ours that are out and recent.
constexpr unsigned kMostAsking = 16;

}  // namespace

Connector::Connector(Domain& domain, const std::vector<Port>& ports, const Adapters& adapters,
                     Directory& directory, Log& log, uint64_t secret, LinkOwner& owner)
    : domain_(domain),
      ports_(ports),
      adapters_(adapters),
      self_(directory.self()),
      owner_(owner),
      courier_(domain, ports, directory, secret, owner, [this](const Handshake& message) {
          on_message(message, CarrierKind::kNameService);
      }) {
    const CarrierConfig& config = domain.config.carriers;
    const auto on_ethernet = [](const Port& port) {
        return port.card.link_layer != LinkLayer::kInfiniBand;
    };
    if (config.rdmacm_priority != 0 && std::ranges::any_of(ports, on_ethernet)) {
        failure_of([&] {
            rdmacm_.emplace(domain.config, domain.control, log,
                            [this](const RdmacmCarrier::Event& event) { on_cm_event(event); });
        });
    }
    domain.control.on_each_round([this](Time now) { return tick(now); });
}

void Connector::listen(Port& port) {
    if (rdmacm_) failure_of([&] { rdmacm_->listen(port); });
    courier_.listen_for(port);
}

void Connector::close() {
    courier_.close();
    while (const ExchangeRef exchange = exchanges_.any()) drop(exchange);
    if (rdmacm_) rdmacm_->close();
}

void Connector::start(ConnectOrder order) {
    domain_.control.post([this, order = std::move(order)]() mutable {
        if (courier_.is_closed()) return;
        // If the peer's request has come first, its link will serve.
        ExchangeRef exchange = exchanges_.find_with(order.peer, [&](const Exchange& other) {
            return !other.terms.initiator && other.attempt_id == 0 && other.peer != self_ &&
                   other.stage != Stage::kAccepted && same_addresses(other.terms.path, order.path);
        });
        if (exchange) {
            exchanges_.remove(exchange);
            if (!exchange->admitted) exchange->slot = std::move(order.slot);
        } else {
            exchange = std::make_shared<Exchange>(Exchange{.peer = order.peer,
                                                           .secret = order.secret,
                                                           .terms = {order.path, order.id, true},
                                                           .optional = order.optional,
                                                           .slot = std::move(order.slot),
                                                           .admitted = true,
                                                           .queued_at = Clock::now()});
        }
        exchange->attempt_id = order.id;
        exchanges_.add(exchange);
    });
}

void Connector::forget(uint64_t id, bool initiator) {
    domain_.control.post([=, this] {
        if (const ExchangeRef exchange = exchanges_.find(id, initiator)) drop(exchange);
    });
}

void Connector::receive(const Handshake& message, CarrierKind carrier) {
    domain_.control.post([=, this] { on_message(message, carrier); });
}

// Requests go before our own attempts, because their senders have paid for a queue pair already.
Time Connector::tick(Time now) {
    while (const ExchangeRef stale = expiries_.take_due(now)) fail(stale, {Cause::kNoAnswer});
    const uint32_t waiting_with_slots = start_requests(ExchangeTable::kRequestsWithSlots);
    const uint32_t waiting = waiting_with_slots + start_requests(ExchangeTable::kRequests);
    if (waiting_requests_.exchange(waiting) != waiting) domain_.work.bell().ring();

    while (asking_.take_due(now)) continue;
    while (asking_.size() < kMostAsking) {
        const ExchangeRef attempt = exchanges_.startable(ExchangeTable::kAttempts).first;
        if (!attempt) break;
        create(attempt);
    }
    while (const ExchangeRef exchange = resends_.take_due(now)) send_request(exchange, now);
    // Nothing announces that a link slot has become free.
    return std::min({courier_.tick(now), resends_.first_time(), expiries_.first_time(),
                     asking_.first_time(), waiting != 0 ? now + domain_.timeouts.ping : kNever});
}

// Gives how many are left waiting for a link slot.
uint32_t Connector::start_requests(ExchangeTable::Queue queue) {
    for (;;) {
        const auto [oldest, count] = exchanges_.startable(queue);
        if (oldest && admit(oldest)) {
            create(oldest);
        } else if (!oldest || !oldest->dropped) {
            return count;
        }
    }
}

bool Connector::admit(const ExchangeRef& exchange) {
    using Verdict = LinkOwner::Verdict;
    if (exchange->admitted) return true;
    const Path& path = exchange->terms.path;
    const bool has_slot = exchange->slot || exchange->attempt_id != 0;
    const Verdict verdict =
        owner_.admit(exchange->heard, path, has_slot ? nullptr : &exchange->slot);
    if (verdict == Verdict::kNoRoom) courier_.answer(exchange->heard, path, Step::kNoRoom);
    if (verdict == Verdict::kNoRoom || verdict == Verdict::kIgnored)
        fail(exchange, {Cause::kPeerClosed});
    return exchange->admitted = verdict == Verdict::kAdmitted;
}

void Connector::create(const ExchangeRef& exchange) {
    exchanges_.dequeue(exchange);
    expiries_.erase(exchange);
    if (exchange->terms.initiator) asking_.set(exchange, kNever);
    exchange->stage = Stage::kCreating;
    const Port& port = ports_[exchange->terms.path.local_port];
    const auto pkey_index = port.pkey_index(exchange->terms.path.pkey);
    if (!pkey_index && !port.device->iwarp)
        return fail(exchange, {Cause::kBroken, "the port does not hold the path's partition key"});
    const auto made = std::make_shared<std::shared_ptr<QueuePair>>();
    command(
        exchange,
        [this, made, &adapter = *adapters_[port.device->index], number = port.number, pkey_index,
         slot = std::move(exchange->slot)] {
            *made =
                std::make_shared<QueuePair>(domain_, adapter, number, pkey_index.value_or(0), slot);
        },
        [this, made, exchange] {
            exchange->queue_pair = std::move(*made);
            on_created(exchange);
        });
}

void Connector::on_created(const ExchangeRef& exchange) {
    if (!exchange->terms.initiator) return connect(exchange);
    exchange->stage = Stage::kAsking;
    exchange->asked_at = Clock::now();
    asking_.set(exchange, exchange->asked_at + domain_.timeouts.attempt);
    owner_.on_attempt_news(exchange->peer, exchange->attempt_id, AttemptNews::kAsked);
    if (exchange->terms.path.carrier == CarrierKind::kRdmacm) {
        exchange->cm_id = rdmacm_->resolve_address(exchange->peer, exchange->terms,
                                                   ports_[exchange->terms.path.local_port]);
    } else {
        send_request(exchange, exchange->asked_at);
    }
}

void Connector::send_request(const ExchangeRef& exchange, Time now) {
    const Duration attempt = domain_.timeouts.attempt;
    const unsigned sent = exchange->requests_sent++;
    courier_.send(compose(Step::kRequest, *exchange), exchange->terms.path);
    resend_at(exchange,
              now + (exchange->terms.path.carrier == CarrierKind::kDatagram
                         ? doubled(kFirstResend, sent, domain_.config.carriers.datagram_resend)
                         : doubled(attempt / 4, sent, 4 * attempt)));
}

// librdmacm cannot be asked to repeat a request.
void Connector::resend_at(const ExchangeRef& exchange, Time time) {
    if (!exchange->cm_id) resends_.set(exchange, exchange->resend_at = time);
}

void Connector::connect(const ExchangeRef& exchange) {
    exchange->stage = Stage::kConnecting;
    if (exchange->terms.initiator) {
        asking_.set(exchange, kNever);
        // While our adapter works, a repeated request tells the peer that we have not given up.
        resend_at(exchange, Clock::now() + domain_.timeouts.attempt / 2);
    }
    const Path& path = exchange->terms.path;
    const Handshake& heard = exchange->heard;
    const auto queue_pair = exchange->queue_pair;
    const uint8_t reads = std::min(queue_pair->reads_in_flight, heard.reads_in_flight);
    std::function<void()> call;
    if (exchange->cm_id) {
        call = [=, this, id = exchange->cm_id, mtu = path.mtu, ece = heard.ece] {
            rdmacm_->make_ready(*id, *queue_pair, mtu, reads, ece);
        };
    } else {
        const ibv_ah_attr address = address_vector(ports_[path.local_port], path,
                                                   domain_.config.queue_pair, exchange->terms.id);
        const QueuePair::Remote remote{address, path.mtu, reads, heard.qpn, heard.psn, heard.ece};
        call = [queue_pair, remote] { queue_pair->connect(remote); };
    }
    command(exchange, std::move(call), [this, exchange] { hand_over(exchange); });
}

// The data plane must know an acceptor's queue pair before the reply leaves, or it would drop the
// hello that follows.
void Connector::hand_over(const ExchangeRef& exchange) {
    const LinkTerms& terms = exchange->terms;
    exchange->reply = compose(Step::kReply, *exchange);
    const auto queue_pair = exchange->queue_pair;
    queue_pair->set_carrier_state(exchange->cm_id);
    if (!owner_.adopt(exchange->heard, terms, std::exchange(exchange->attempt_id, 0), queue_pair)) {
        courier_.answer(exchange->heard, terms.path, Step::kReset);
        return drop(exchange);
    }
    exchange->stage = Stage::kAccepted;
    if (terms.initiator) return drop(exchange);
    if (exchange->cm_id) {
        command(
            exchange,
            [this, queue_pair, id = exchange->cm_id, reply = exchange->reply] {
                rdmacm_->accept(*id, *queue_pair, reply);
            },
            [] {});
    } else {
        courier_.send(exchange->reply, terms.path);
    }
    discard(*exchange);
}

void Connector::command(const ExchangeRef& exchange, std::function<void()> call,
                        std::function<void()> then) {
    const uint8_t port = exchange->terms.path.local_port;
    exchanges_.begin_command(port);
    // Each stage hands on what it holds, so that no queue pair is destroyed on the control thread.
    const auto finish = [this, exchange, port](std::function<void()> next,
                                               const std::optional<Failure>& failure) {
        exchanges_.end_command(port);
        if (failure && failure->cause == Cause::kLimit) owner_.on_limit();
        if (failure && failure->cause == Cause::kForbidden) owner_.on_forbidden(exchange->peer);
        if (exchange->dropped) {
            domain_.control.offload({CallQueue::Kind::kDestroy, port}, [next = std::move(next)] {});
        } else if (failure) {
            fail(exchange, *failure);
        } else {
            guarded(exchange, next);
        }
    };
    domain_.control.offload(
        {CallQueue::Kind::kCommands, port},
        [this, finish, call = std::move(call), then = std::move(then)]() mutable {
            const auto failure = failure_of(std::exchange(call, {}));
            domain_.control.post([finish, failure, then = std::move(then)]() mutable {
                finish(std::move(then), failure);
            });
        });
}

void Connector::guarded(const ExchangeRef& exchange, const std::function<void()>& action) {
    if (const auto failure = failure_of(action)) fail(exchange, *failure);
}

void Connector::fail(const ExchangeRef& exchange, const Failure& failure) {
    const bool has_link = exchange->stage == Stage::kAccepted;
    if (has_link || exchange->attempt_id != 0)
        owner_.on_failure(exchange->peer, has_link ? exchange->terms.id : exchange->attempt_id,
                          failure);
    // A request that failed for another reason is simply sent again.
    if (!exchange->terms.initiator && failure.cause == Cause::kLimit)
        courier_.answer(exchange->heard, exchange->terms.path, Step::kLimit);
    drop(exchange);
}

void Connector::drop(const ExchangeRef& exchange) {
    if (std::exchange(exchange->dropped, true)) return;
    if (exchange->cm_id && !exchange->terms.initiator && exchange->stage != Stage::kAccepted)
        rdma_reject(exchange->cm_id->get(), nullptr, 0);
    exchange->slot.reset();
    discard(*exchange);
    unfile(exchange);
}

void Connector::unfile(const ExchangeRef& exchange) {
    exchanges_.remove(exchange);
    for (Agenda* agenda : {&resends_, &expiries_, &asking_}) agenda->erase(exchange);
}

void Connector::discard(Exchange& exchange) {
    if (!exchange.queue_pair && !exchange.cm_id) return;
    // A queue pair goes before its id: a pair destroys its second member first.
    domain_.control.offload(
        {CallQueue::Kind::kDestroy, exchange.terms.path.local_port},
        [held = std::pair(std::move(exchange.cm_id), std::move(exchange.queue_pair))] {});
}

void Connector::on_message(const Handshake& message, CarrierKind carrier,
                           std::shared_ptr<CmId> id) {
    const auto way_back = courier_.path_back(message, carrier);
    if (courier_.is_closed() || !way_back) {
        if (id) rdma_reject(id->get(), nullptr, 0);
        return;
    }
    const Path& path = *way_back;
    if (message.step == Step::kRequest) return on_request(message, path, std::move(id));
    if (!id && !courier_.relay(message, path)) on_answer(message, path);
}

void Connector::on_request(const Handshake& request, const Path& path, std::shared_ptr<CmId> id) {
    const Time now = Clock::now();
    const Time stale_at = now + 4 * std::max<Duration>(domain_.config.carriers.datagram_resend,
                                                       4 * domain_.timeouts.attempt);
    ExchangeRef exchange = exchanges_.find(request.link_id, false);
    if (exchange && !id) {  // our answer is late, or was lost
        if (exchange->stage == Stage::kQueued && !exchange->cm_id)
            expiries_.set(exchange, stale_at);
        if (exchange->stage != Stage::kAccepted) return courier_.answer(request, path, Step::kBusy);
        owner_.on_request_repeated(request.from);
        return courier_.send(exchange->reply, path);
    }
    const Port& port = ports_[request.to_port];
    ExchangeRef own = exchanges_.find_with(request.from, [&](const Exchange& other) {
        return other.terms.initiator && other.peer != self_ && same_route(other.terms.path, path);
    });
    // When both ends have asked, the request of the lower name stands. One of ours from before an
    // outage may be far into its back-off; librdmacm's cannot be hurried, so it races the peer's.
    bool ours_stands = own && own->stage >= Stage::kAsking &&
                       (self_.key() < request.from.key() || own->stage != Stage::kAsking);
    if (ours_stands && id && now - own->asked_at > domain_.timeouts.attempt) {
        ours_stands = false;
        own = nullptr;
    }
    // Our datagram will never arrive if the peer has a new LID.
    if (ours_stands && path.carrier == CarrierKind::kDatagram && own->stage == Stage::kAsking)
        ours_stands = own->terms.path.remote_lid == path.remote_lid;
    if (ours_stands && !id && own->stage == Stage::kAsking) {
        resend_at(own, std::min(own->resend_at, now + kFirstResend));
        owner_.on_attempt_news(own->peer, own->attempt_id, AttemptNews::kBusy);
    }
    const bool repeated = request.from != self_ && owner_.has_link(request.from, request.link_id);
    if (exchange || ours_stands || repeated || !port.active || !adapters_[port.device->index]) {
        if (id) rdma_reject(id->get(), nullptr, 0);
        return;
    }

    // Our attempt becomes the answer, with its queue pair, unless iWARP has tied that to a socket.
    if (own && own->cm_is_connecting && port.device->iwarp) {
        fail(own, {Cause::kClosed});
        own = nullptr;
    }
    if (own) unfile(own);
    exchange = own ? own : new_request(request, id != nullptr);
    exchange->peer = request.from;
    exchange->secret = request.reply_secret;
    exchange->terms = {path, request.link_id, false};
    exchange->heard = request;
    exchange->cm_id = std::move(id);
    exchanges_.add(exchange);
    if (exchange->stage == Stage::kQueued && !exchange->cm_id) expiries_.set(exchange, stale_at);
    if (path.carrier == CarrierKind::kDatagram) courier_.answer(request, path, Step::kBusy);
    if (!own) return;
    owner_.on_attempt_news(own->peer, own->attempt_id, AttemptNews::kAnswered);
    if (own->stage == Stage::kAsking) guarded(own, [&] { connect(own); });
}

// librdmacm does not repeat a request, so only a peer's next one shows that it has given up
// waiting. That takes the earlier one's place in the queue.
ExchangeRef Connector::new_request(const Handshake& request, bool through_rdmacm) {
    const ExchangeRef earlier = exchanges_.find_with(request.from, [&](const Exchange& other) {
        return through_rdmacm && other.cm_id && other.stage == Stage::kQueued &&
               other.attempt_id == 0 && !other.heard.optional && !request.optional;
    });
    if (earlier) drop(earlier);
    return std::make_shared<Exchange>(
        Exchange{.queued_at = earlier ? earlier->queued_at : Clock::now()});
}

void Connector::on_answer(const Handshake& message, const Path& path) {
    if (message.step == Step::kReset || message.step == Step::kGoodbye) {
        for (const bool initiator : {false, true}) {
            if (const ExchangeRef ended = exchanges_.find(message.link_id, initiator))
                fail(ended, {Cause::kPeerClosed});
        }
        return owner_.on_failure(message.from, message.link_id, {Cause::kPeerClosed});
    }
    const ExchangeRef exchange = exchanges_.find(message.link_id, true);
    if (!exchange) {
        // The peer has made a queue pair for a request that we have given up.
        if (message.step == Step::kReply && !owner_.has_link(message.from, message.link_id))
            courier_.answer(message, path, Step::kReset);
        return;
    }
    if (exchange->peer != message.from || exchange->stage != Stage::kAsking || exchange->cm_id)
        return;
    const Time now = Clock::now();
    asking_.set(exchange, now + domain_.timeouts.attempt);
    if (message.step == Step::kNoRoom) return fail(exchange, {Cause::kPeerClosed});
    if (message.step == Step::kLimit) return fail(exchange, {Cause::kPeerLimit});
    if (message.step == Step::kBusy) {
        resend_at(exchange, std::max(exchange->resend_at, now + domain_.timeouts.ping));
        return owner_.on_attempt_news(exchange->peer, exchange->attempt_id, AttemptNews::kBusy);
    }
    owner_.on_attempt_news(exchange->peer, exchange->attempt_id, AttemptNews::kAnswered);
    exchange->heard = message;
    Path& agreed = exchange->terms.path;
    agreed.remote_gid = message.from_gid;
    agreed.remote_lid = message.lid;
    agreed.mtu = std::min(agreed.mtu, message.mtu);
    guarded(exchange, [&] { connect(exchange); });
}

void Connector::on_cm_event(const RdmacmCarrier::Event& event) {
    using EventKind = RdmacmCarrier::Event::Kind;
    if (event.kind == EventKind::kRequest)
        return on_message(*event.message, CarrierKind::kRdmacm, event.id);
    const ExchangeRef exchange = exchanges_.find(event.link_id, event.initiator);
    if (event.kind == EventKind::kError) {
        const Failure failure{Cause::kBroken, event.error};
        return exchange ? fail(exchange, failure)
                        : owner_.on_failure(event.peer, event.link_id, failure);
    }
    if (!exchange || exchange->stage != Stage::kAsking) return;
    guarded(exchange, [&] {
        Path& path = exchange->terms.path;
        if (event.kind == EventKind::kAddressResolved)
            return rdmacm_->resolve_route(*exchange->cm_id, ports_[path.local_port]);
        if (event.kind == EventKind::kRouteResolved) {
            exchange->cm_is_connecting = true;
            return rdmacm_->connect(exchange->cm_id, exchange->queue_pair,
                                    compose(Step::kRequest, *exchange));
        }
        owner_.on_attempt_news(exchange->peer, exchange->attempt_id, AttemptNews::kAnswered);
        if (event.kind == EventKind::kEstablished) {  // not every driver passes its data on
            exchange->heard.from = exchange->peer;
            exchange->heard.reply_secret = exchange->secret;
            return hand_over(exchange);
        }
        if (!event.message || event.message->link_id != event.link_id ||
            event.message->from != exchange->peer)
            throw Error("a stranger answered");
        exchange->heard = *event.message;
        path.mtu = std::min(path.mtu, event.message->mtu);
        connect(exchange);
    });
}

Handshake Connector::compose(Step step, const Exchange& exchange) const {
    const QueuePair& queue_pair = *exchange.queue_pair;
    Handshake message = courier_.compose(step, exchange.peer, exchange.secret, exchange.terms.path,
                                         exchange.terms.id);
    message.optional = exchange.optional;
    message.reads_in_flight = queue_pair.reads_in_flight;
    if (!exchange.terms.initiator)
        message.reads_in_flight = std::min(message.reads_in_flight, exchange.heard.reads_in_flight);
    message.qpn = queue_pair.qpn;
    message.psn = queue_pair.psn;
    message.ece = step == Step::kReply ? queue_pair.agreed_ece : queue_pair.offered_ece;
    return message;
}

}  // namespace openib
