#include "contrib/softhca/send_queue.h"

#include "contrib/softhca/queue_pair.h"
#include "contrib/softhca/queues.h"

namespace softhca {
namespace {

constexpr int kRetryRnrForever = 7;
constexpr Duration kFetchDelay = 50us;
constexpr Duration kLongestDetour = 2ms;

// The encoding of min_rnr_timer: 10 us, 20, 30, 40, 60, 80, 120... and 655 ms for zero.
Duration rnr_delay(unsigned code) {
    if (code == 1) return 10us;
    if (code == 0) code = 32;
    return (code % 2 == 0 ? 10us : 15us) * (1U << code / 2);
}

// Mostly short, so that a hostile run still gets somewhere, and now and then long.
Duration hostile_delay(Random& random) {
    if (random.chance(0.5)) return 0ns;
    return random.up_to(random.chance(0.01) ? 1ms : 20us);
}

Counter counter_of(Operation operation) {
    switch (operation) {
        case Operation::kWrite:
            return Counter::kWrites;
        case Operation::kRead:
            return Counter::kReads;
        case Operation::kAtomic:
            return Counter::kAtomics;
        case Operation::kDatagram:
            return Counter::kDatagrams;
        default:
            return Counter::kSends;
    }
}

ibv_wc_opcode completion_opcode(const Message& message) {
    if (message.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) return IBV_WC_COMP_SWAP;
    if (message.is_atomic()) return IBV_WC_FETCH_ADD;
    if (message.fetches()) return IBV_WC_RDMA_READ;
    return message.is_write() ? IBV_WC_RDMA_WRITE : IBV_WC_SEND;
}

}  // namespace

// A queue pair that went straight from reset to error has no port.
unsigned SendQueue::port() const { return std::max<unsigned>(qp_.shared().attr.port_num, 1); }

void SendQueue::post(Request request) {
    const ibv_qp_state state = qp_.shared().state;
    require(state == IBV_QPS_RTS || state == IBV_QPS_ERR);
    if (request.verdict) {
        requests_.push_back(std::move(request));
        ++posted_;
        return;
    }
    require(posted_ - qp_.shared().sends_retired < qp_.capacity().max_send_wr, ENOMEM);
    if (const auto fault = context_.strike(FaultKind::kFailPost, FaultKind::kFailPost, port(),
                                           request.operation())) {
        throw Failure(fault->error);
    }
    count(context_.counters(port()), Counter::kRequests);
    count(context_.counters(port()), counter_of(request.operation()));
    if (request.copy || !request.head.empty())
        count(context_.counters(port()), Counter::kInlineRequests);
    request.due = arrival(request.message.length);
    if (Random* random = context_.hostile()) {
        request.due = std::max(request.due, Clock::now()) + hostile_delay(*random);
        if (context_.is_iwarp() && state == IBV_QPS_RTS) complete_early(request);
    }
    requests_.push_back(std::move(request));
    ++posted_;
}

Time SendQueue::arrival(uint64_t bytes) {
    const Time over_link = context_.arrival(port(), bytes);
    const Port& link = context_.node().port(port());
    if (link.bytes_per_second_per_qp == 0) return over_link;
    free_ = std::max(free_, Clock::now()) +
            Duration(bytes * std::nano::den / link.bytes_per_second_per_qp);
    return std::max(over_link, free_ + link.latency);
}

// On iWARP a send or write is complete once TCP has taken its bytes.
void SendQueue::complete_early(Request& request) {
    if (request.message.fetches() || (!requests_.empty() && !requests_.back().completed) ||
        requests_.size() >= qp_.capacity().max_send_wr) {
        return;
    }
    const std::optional<Pieces> local = local_pieces(request);
    std::vector<char> bytes;
    if (!local || !gather(*local, bytes)) return;
    request.copy = std::move(bytes);
    complete(request, IBV_WC_SUCCESS);
}

void SendQueue::run() {
    if (requests_.empty()) return;
    const Time now = Clock::now();
    const auto failed = [&] { return qp_.shared().state == IBV_QPS_ERR; };
    while (!failed() && delivered_ < requests_.size() && requests_[delivered_].due <= now &&
           !waits_for_late_packets(requests_[delivered_])) {
        attempt(requests_[delivered_]);
        if (!failed()) retire_delivered(now);
    }
    if (failed()) {
        // What was delivered but not yet acknowledged is flushed like the rest.
        for (Request& request : requests_) complete(request, IBV_WC_WR_FLUSH_ERR);
        requests_.clear();
        delivered_ = late_ = 0;
    }
    retire_delivered(now);
    if (requests_.empty()) return;
    Time next = requests_.front().due;
    if (delivered_ < requests_.size()) next = std::min(next, requests_[delivered_].due);
    context_.revisit(qp_, next);
}

void SendQueue::retire_delivered(Time until) {
    for (; delivered_ != 0 && requests_.front().due <= until; --delivered_) {
        if (const ibv_wc_status status = receive_late_packet(requests_.front())) {
            delivered_ = late_ = 0;
            return end_with(status);
        }
        complete(requests_.front(), IBV_WC_SUCCESS);
        requests_.pop_front();
    }
}

bool SendQueue::waits_for_late_packets(const Request& request) const {
    if (late_ == 0) return false;
    const ibv_wr_opcode opcode = request.message.opcode;
    const bool can_pass = opcode == IBV_WR_RDMA_WRITE ||
                          (opcode == IBV_WR_RDMA_READ && context_.profile().adaptive_routing);
    const auto fetches = [](const Request& earlier) { return earlier.message.fetches(); };
    return !can_pass || request.order == Order::kStrong ||
           (request.order == Order::kFenced &&
            std::any_of(requests_.begin(), requests_.begin() + static_cast<ptrdiff_t>(delivered_),
                        fetches));
}

// What has been acknowledged is ahead of this request on the target's bus.
void SendQueue::pass_late_packets(const Request& request) {
    for (const auto& packet : std::exchange(on_target_bus_, {})) packet->land(context_.fabric());
    if (late_ == 0 || !request.message.fetches()) return;
    for (size_t earlier = 0; earlier < delivered_; ++earlier) {
        if (const auto& packet = requests_[earlier].late_packet) packet->overtaken = true;
    }
}

ibv_wc_status SendQueue::receive_late_packet(Request& request) {
    const std::shared_ptr<LatePacket> packet = std::move(request.late_packet);
    if (!packet) return IBV_WC_SUCCESS;
    --late_;
    if (!packet->overtaken) return packet->land(context_.fabric());
    on_target_bus_.push_back(packet);
    context_.at(Clock::now() + kLongestDetour,
                [packet, &fabric = context_.fabric()] { packet->land(fabric); });
    return IBV_WC_SUCCESS;
}

void SendQueue::reset() {
    requests_.clear();
    on_target_bus_.clear();
    delivered_ = late_ = posted_ = uncovered_ = 0;
    free_ = {};
    qp_.shared().sends_retired = 0;
}

// Keys are checked at every attempt, so a region that is deregistered too soon is noticed.
std::optional<Pieces> SendQueue::local_pieces(Request& request) {
    if (request.copy) return Pieces{{request.copy->data(), request.copy->size()}};
    uint32_t access = request.message.fetches() ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (request.message.fetches() && context_.is_iwarp()) access |= IBV_ACCESS_REMOTE_WRITE;
    Pieces pieces;
    if (!request.head.empty()) pieces.push_back({request.head.data(), request.head.size()});
    for (const ibv_sge& entry : request.entries) {
        if (entry.length == 0) continue;
        const auto address = translate(context_.node(), qp_.shared().domain, entry, access);
        if (!address) return std::nullopt;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        pieces.push_back({reinterpret_cast<void*>(*address), entry.length});
    }
    if (request.landing != nullptr) return Pieces{{request.landing, request.message.length}};
    return pieces;
}

void SendQueue::attempt(Request& request) {
    if (request.verdict) {
        return *request.verdict == IBV_WC_SUCCESS ? finish(request) : fail(*request.verdict);
    }
    if (qp_.shared().must_listen_first) {
        request.due = Clock::now() + 200us;
        return;
    }
    Message& message = request.message;
    const Port& source = context_.node().port(port());
    const bool datagram = message.type == IBV_QPT_UD;
    if (message.length > (datagram ? mtu_bytes(source.attr.active_mtu) : source.attr.max_msg_sz)) {
        return fail(IBV_WC_LOC_LEN_ERR);
    }
    if (message.is_atomic() && context_.profile().atomics == Feature::kFails) {
        return fail(IBV_WC_LOC_QP_OP_ERR);
    }
    if (request.lost_address && *request.lost_address) {
        warn("an address handle was destroyed before a request that names it had been sent");
        return fail(IBV_WC_LOC_QP_OP_ERR);
    }
    if (request.doomed) return handle(request, {IBV_WC_RETRY_EXC_ERR});
    const std::optional<Pieces> local = local_pieces(request);
    if (!local) return fail(IBV_WC_LOC_PROT_ERR);
    message.pkey = source.pkey(qp_.shared().attr.pkey_index);
    message.psn = psn_;
    message.read_in_order = context_.node().has_promised_order;
    if (datagram) return send_datagram(request, *local);
    pass_late_packets(request);
    if (!request.started) return start(request, *local);
    if (std::exchange(request.may_be_passed, false) && land_next_write()) {
        request.due = Clock::now() + context_.random().up_to(20us);
        return;
    }
    handle(request, deliver(context_.fabric(), source, message, *local));
}

// Lets the write behind the one being attempted pass it, if its region allows that.
bool SendQueue::land_next_write() {
    if (delivered_ + 1 == requests_.size()) return false;
    Request& next = requests_[delivered_ + 1];
    if (next.message.opcode != IBV_WR_RDMA_WRITE || next.due > Clock::now()) return false;
    const std::optional<Pieces> local = local_pieces(next);
    Message ahead = next.message;
    ahead.pkey = requests_[delivered_].message.pkey;
    ahead.psn = psn_;
    ahead.part = Part::kAhead;
    if (!local || deliver(context_.fabric(), context_.node().port(port()), ahead, *local).status !=
                      IBV_WC_SUCCESS) {
        return false;
    }
    next.message.part = Part::kNothing;
    next.started = true;
    return true;
}

// The first attempt, at which chance decides what happens to the request.
void SendQueue::start(Request& request, const Pieces& local) {
    request.started = true;
    if (const auto fault =
            context_.strike(FaultKind::kDrop, FaultKind::kRandom, port(), request.operation())) {
        return inject(*fault, request, local);
    }
    Message& message = request.message;
    Random* random = context_.hostile();
    request.late_packet = LatePacket::take_from(message, local, context_);
    if (random != nullptr && !request.late_packet && message.is_write() && message.length > 1 &&
        random->chance(0.5)) {
        choose_gap(message);
    }
    handle(request, deliver(context_.fabric(), context_.node().port(port()), message, local));
}

void SendQueue::choose_gap(Message& message) {
    if (message.length == 0) return;
    message.part = Part::kAroundGap;
    message.gap.begin = context_.random().below(message.length);
    message.gap.end =
        message.gap.begin + 1 + context_.random().below(message.length - message.gap.begin);
}

void SendQueue::inject(const Fault& fault, Request& request, const Pieces& local) {
    Message message = request.message;
    const Port& source = context_.node().port(port());
    switch (fault.kind) {
        case FaultKind::kQpError:
            return qp_.fail(IBV_EVENT_QP_FATAL);
        case FaultKind::kDeviceFatal:
            return context_.kill();
        case FaultKind::kPortDown:
        case FaultKind::kPortSilent: {
            const bool down = fault.kind == FaultKind::kPortDown;
            context_.change_port(port(),
                                 link_change(down ? SOFTHCA_LINK_DOWN : SOFTHCA_LINK_SILENT));
            if (fault.duration == 0ns) return;
            return context_.at(Clock::now() + fault.duration, [&context = context_, port = port()] {
                context.change_port(port, link_change(SOFTHCA_LINK_UP));
            });
        }
        case FaultKind::kHalfWrite:
            message.part = Part::kAroundGap;
            message.gap = {message.length / 2, message.length};
            deliver(context_.fabric(), source, message, local);
            break;
        case FaultKind::kLostAck: {
            // What a read or an atomic fetched travels in the acknowledgement, and is lost with it.
            std::vector<char> lost(message.fetches() ? message.length : 0);
            deliver(context_.fabric(), source, message,
                    message.fetches() ? Pieces{{lost.data(), lost.size()}} : local);
            break;
        }
        case FaultKind::kDelayedWrite:
            deliver_later(message, local, fault.duration);
            return fail(IBV_WC_RETRY_EXC_ERR);
        default:
            return handle(request, {IBV_WC_RETRY_EXC_ERR});
    }
    request.doomed = true;
}

// The message is now on the wire, and outlives its queue pair and its source buffer.
void SendQueue::deliver_later(const Message& message, const Pieces& local, Duration delay) {
    std::vector<char> bytes;
    if (!gather(local, bytes)) return;
    context_.at(Clock::now() + delay, [&fabric = context_.fabric(), message, bytes,
                                       source = context_.node().port(port())]() mutable {
        deliver(fabric, source, message, {{bytes.data(), bytes.size()}});
    });
}

void SendQueue::send_datagram(Request& request, const Pieces& local) {
    const auto struck = [&](FaultKind kind) {
        return !request.started && context_.strike(kind, kind, port(), Operation::kDatagram);
    };
    if (!struck(FaultKind::kDatagramLoss)) {
        if (struck(FaultKind::kDatagramReorder)) {
            deliver_later(request.message, local, 1ms + context_.random().up_to(5ms));
        } else if (deliver(context_.fabric(), context_.node().port(port()), request.message, local)
                       .early) {
            request.started = true;
            request.due = Clock::now() + kFetchDelay;
            return;
        }
        if (struck(FaultKind::kDatagramRepeat)) {
            deliver_later(request.message, local, context_.random().up_to(5ms));
        }
    }
    finish(request);
}

void SendQueue::handle(Request& request, Reply reply) {
    const ibv_qp_attr& attr = qp_.shared().attr;
    if (reply.early) {
        request.due = Clock::now() + kFetchDelay;
    } else if (reply.status == IBV_WC_SUCCESS && request.message.part == Part::kAroundGap) {
        request.message.part = Part::kGap;
        request.may_be_passed = reply.relaxed;
        request.due = Clock::now() + context_.random().up_to(20us);
    } else if (reply.status == IBV_WC_SUCCESS) {
        psn_ = request.message.next_psn();
        finish(request);
        if (reply.way_back != 0ns)
            request.due = std::max(request.due, Clock::now()) + reply.way_back;
    } else if (reply.status == IBV_WC_RNR_RETRY_EXC_ERR) {
        count(context_.counters(port()), Counter::kRnrs);
        if (attr.rnr_retry != kRetryRnrForever && request.rnr_retries++ >= attr.rnr_retry) {
            return fail(reply.status);
        }
        request.retries = 0;
        request.due = Clock::now() + rnr_delay(reply.rnr_timer);
    } else if (reply.status == IBV_WC_RETRY_EXC_ERR) {
        // The last try gets its full time-out too, and is judged when that has passed.
        if (request.retries > attr.retry_cnt) return fail(reply.status);
        request.doomed |= ++request.retries > attr.retry_cnt;
        count(context_.counters(port()), Counter::kRetries);
        request.due =
            attr.timeout == 0 ? kNever : Clock::now() + 4096ns * (int64_t{1} << attr.timeout);
    } else {
        fail(reply.status);
    }
}

void SendQueue::finish(Request& request) {
    count(context_.counters(port()), Counter::kBytes, request.message.length);
    Random* random = context_.hostile();
    request.due = random == nullptr ? Time{} : Clock::now() + hostile_delay(*random);
    ++delivered_;
    if (!request.late_packet) return;
    request.due = Clock::now() + context_.random().up_to(kLongestDetour);
    ++late_;
}

// Ends the request being attempted. Its failure acknowledges those before it.
void SendQueue::fail(ibv_wc_status status) {
    retire_delivered(kNever);
    end_with(status);
}

// The same for the oldest request.
void SendQueue::end_with(ibv_wc_status status) {
    // The state changes first, so whoever sees the completion finds the queue pair in error. The
    // receives are flushed last, so the cause is the first error in a shared completion queue.
    const bool reported = !requests_.front().completed;
    qp_.fail(reported ? std::nullopt : std::optional(IBV_EVENT_QP_FATAL),
             [&] { complete(requests_.front(), status); });
}

void SendQueue::complete(Request& request, ibv_wc_status status) {
    if (std::exchange(request.completed, true)) return;
    ++uncovered_;
    if (status == IBV_WC_SUCCESS && !request.signalled) return;
    ibv_wc wc{};
    wc.wr_id = request.id;
    wc.status = status;
    wc.opcode = completion_opcode(request.message);
    wc.byte_len = request.message.fetches() ? request.message.length : 0;
    wc.qp_num = qp_.qp_num;
    complete_send(context_.node(), CompletionQueue::of(qp_.send_cq).shared(), qp_.shared(), wc,
                  std::exchange(uncovered_, 0));
}

}  // namespace softhca
