#include "tests/sim/send_queue.h"

#include "tests/sim/queue_pair.h"

namespace openib::sim {
namespace {

constexpr uint8_t kRnrRetryForGood = 7;

// The encoding of min_rnr_timer: 10 us, 20, 30, 40, 60, 80, 120... and 655 ms for zero.
Duration rnr_delay(unsigned code) {
    if (code == 1) return 10us;
    if (code == 0) code = 32;
    return (code % 2 == 0 ? 10us : 15us) * (1U << code / 2);
}

Duration hostile_delay() {
    if (!network().is_hostile || one_in(2)) return 0s;
    return up_to(one_in(100) ? 1ms : 20us);
}

Operation operation_of(const Packet& packet) {
    if (packet.type == IBV_QPT_UD) return Operation::kDatagram;
    if (packet.opcode == IBV_WR_SEND) return Operation::kSend;
    if (packet.opcode == IBV_WR_RDMA_WRITE) return Operation::kWrite;
    return packet.opcode == IBV_WR_RDMA_READ ? Operation::kRead : Operation::kAtomic;
}

// The packet is then on the wire, and outlives its queue pair and its buffer.
void deliver_later(const Packet& packet, Adapter& source, Duration delay) {
    at(now() + delay, [late = packet, exists = source.weak_from_this(),
                       bytes = std::vector(packet.bytes.begin(), packet.bytes.end())]() mutable {
        late.bytes = bytes;
        if (!exists.expired()) QueuePair::deliver(late);
    });
}

}  // namespace

SendQueue::SendQueue(QueuePair& owner, const ibv_qp_init_attr& creation)
    : owner_(owner), capacity_(creation.cap), signals_all_(creation.sq_sig_all != 0) {}

int SendQueue::post(const ibv_send_wr& posted) {
    if (slots_in_use_ == capacity_.max_send_wr) return ENOMEM;
    Request request;
    request.id = posted.wr_id;
    request.is_signalled = signals_all_ || (posted.send_flags & IBV_SEND_SIGNALED);
    Packet& packet = request.packet;
    packet.type = owner_.qp_type;
    packet.opcode = posted.opcode;
    packet.solicited = posted.send_flags & IBV_SEND_SOLICITED;
    if (packet.type == IBV_QPT_UD) {
        request.datagram_address = static_cast<AddressHandle*>(posted.wr.ud.ah)->address;
        packet.target_qp = posted.wr.ud.remote_qpn;
        packet.qkey = posted.wr.ud.remote_qkey;
    } else if (posted.opcode == IBV_WR_RDMA_WRITE || posted.opcode == IBV_WR_RDMA_READ) {
        packet.remote_address = posted.wr.rdma.remote_addr;
        packet.remote_key = posted.wr.rdma.rkey;
    } else if (posted.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ||
               posted.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        packet.remote_address = posted.wr.atomic.remote_addr;
        packet.remote_key = posted.wr.atomic.rkey;
        packet.compare_or_add = posted.wr.atomic.compare_add;
        packet.swap = posted.wr.atomic.swap;
    } else if (posted.opcode != IBV_WR_SEND) {
        fail("a request has an opcode that is not simulated");
    }

    Adapter& adapter = owner_.adapter();
    const bool is_inline = (posted.send_flags & IBV_SEND_INLINE) && !adapter.profile.ignores_inline;
    for (const ibv_sge& piece : std::span(posted.sg_list, posted.num_sge)) {
        request.size += piece.length;
        const auto* bytes = reinterpret_cast<const std::byte*>(piece.addr);
        if (is_inline) request.copy.insert(request.copy.end(), bytes, bytes + piece.length);
        if (!is_inline && piece.length != 0) request.pieces.push_back(piece);
    }
    if (request.copy.size() > capacity_.max_inline_data) return EINVAL;
    const unsigned port = std::max<unsigned>(owner_.attributes().port_num, 1);
    if (const auto fault = owner_.owner().strike(FaultKind::kFailPost, FaultKind::kFailPost, port,
                                                 operation_of(packet)))
        return fault->error;

    ++slots_in_use_;
    adapter.count(Counter::kRequests);
    if (packet.type == IBV_QPT_UD) adapter.count(Counter::kDatagrams);
    request.due = adapter.transmit(port, packet.fetches() ? 0 : request.size) + hostile_delay();
    if (delivered_ == requests_.size() && request.due < alarm_.due()) alarm_.set(request.due);
    requests_.push_back(std::move(request));
    if (owner_.state == IBV_QPS_ERR) flush();
    return 0;
}

void SendQueue::advance() {
    while (!requests_.empty()) {
        const Time retire_at = delivered_ != 0 ? requests_.front().due : kNever;
        const Time attempt_at = may_attempt_next() ? requests_[delivered_].due : kNever;
        if (std::min(retire_at, attempt_at) > now())
            return alarm_.set(std::min(retire_at, attempt_at));
        retire_at <= now() ? retire_oldest() : attempt(requests_[delivered_]);
    }
}

bool SendQueue::may_attempt_next() const {
    if (delivered_ == requests_.size() || owner_.must_listen_first()) return false;
    return open_gaps_ == 0 ||
           (writes_may_pass_ && requests_[delivered_].packet.opcode == IBV_WR_RDMA_WRITE);
}

// Keys are checked and bytes are read at every attempt, so a buffer that goes too soon is noticed.
bool SendQueue::find_bytes(Request& request) const {
    Packet& packet = request.packet;
    unsigned access = packet.fetches() ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (packet.fetches() && owner_.adapter().is_iwarp()) access |= IBV_ACCESS_REMOTE_WRITE;
    if (!request.pieces.empty()) request.copy.clear();
    for (const ibv_sge& piece : request.pieces) {
        std::byte* bytes = owner_.owner().translate(piece, false, access);
        if (!bytes) return false;
        packet.bytes = {bytes, piece.length};
        if (request.pieces.size() == 1) return true;
        if (packet.fetches()) fail("only reads into one piece are simulated");
        request.copy.insert(request.copy.end(), bytes, bytes + piece.length);
    }
    packet.bytes = request.copy;
    return true;
}

void SendQueue::attempt(Request& request) {
    if (request.is_doomed) return on_answer(request, {IBV_WC_RETRY_EXC_ERR});
    Packet& packet = request.packet;
    const ibv_qp_attr& attributes = owner_.attributes();
    const softhca::Port& port = owner_.port();
    const bool is_datagram = packet.type == IBV_QPT_UD;
    if (request.size >
        (is_datagram ? softhca::mtu_bytes(port.attr.active_mtu) : port.attr.max_msg_sz))
        return end_with(IBV_WC_LOC_LEN_ERR);
    if (!find_bytes(request)) return end_with(IBV_WC_LOC_PROT_ERR);
    packet.source = &port;
    packet.source_qp = owner_.qp_num;
    packet.pkey = port.pkey(attributes.pkey_index);
    if (is_datagram) return send_datagram(request);

    packet.address = attributes.ah_attr;
    packet.target_qp = attributes.dest_qp_num;
    packet.first_psn = attributes.sq_psn;
    packet.number = next_number_;
    if (!std::exchange(request.has_started, true)) {
        if (const auto fault = owner_.owner().strike(FaultKind::kDrop, FaultKind::kRandom,
                                                     attributes.port_num, operation_of(packet)))
            return inject(*fault, request);
        if (network().is_hostile && packet.opcode == IBV_WR_RDMA_WRITE && request.size > 1 &&
            one_in(2))
            leave_gap(request);
    }
    on_answer(request, QueuePair::deliver(packet));
}

void SendQueue::send_datagram(Request& request) {
    const auto address = request.datagram_address.lock();
    if (!address) return end_with(IBV_WC_LOC_QP_OP_ERR);
    request.packet.address = *address;
    const auto struck = [&](FaultKind kind) {
        return owner_.owner().strike(kind, kind, owner_.attributes().port_num,
                                     Operation::kDatagram);
    };
    if (!struck(FaultKind::kDatagramLoss)) {
        if (struck(FaultKind::kDatagramReorder)) {
            deliver_later(request.packet, owner_.adapter(), 1ms + up_to(5ms));
        } else {
            QueuePair::deliver(request.packet);
        }
        if (struck(FaultKind::kDatagramRepeat))
            deliver_later(request.packet, owner_.adapter(), up_to(5ms));
    }
    complete_oldest(IBV_WC_SUCCESS);
}

void SendQueue::inject(const softhca::Fault& fault, Request& request) {
    Packet packet = request.packet;
    Adapter& adapter = owner_.adapter();
    const unsigned port = owner_.attributes().port_num;
    std::vector<std::byte> lost;
    switch (fault.kind) {
        case FaultKind::kQpError:
            while (delivered_ != 0 && !network().is_hostile) retire_oldest();
            return owner_.enter_error(IBV_EVENT_QP_FATAL);
        case FaultKind::kDeviceFatal:
            return adapter.kill();
        case FaultKind::kPortDown:
        case FaultKind::kPortSilent:
            adapter.set_link(
                port, fault.kind == FaultKind::kPortDown ? SOFTHCA_LINK_DOWN : SOFTHCA_LINK_SILENT);
            if (fault.duration == 0s) return;
            return at(now() + fault.duration, [port, kept = adapter.shared_from_this()] {
                kept->set_link(port, SOFTHCA_LINK_UP);
            });
        case FaultKind::kDelayedWrite:
            deliver_later(packet, adapter, fault.duration);
            return end_with(IBV_WC_RETRY_EXC_ERR);
        case FaultKind::kHalfWrite:
            packet.part = Packet::Part::kCutOff;
            packet.gap_begin = request.size / 2;
            packet.gap_end = request.size;
            break;
        case FaultKind::kLostAck:
            // What a read or an atomic fetched travels in the acknowledgement, and is lost with it.
            lost.resize(packet.fetches() ? request.size : 0);
            if (packet.fetches()) packet.bytes = lost;
            break;
        default:
            return on_answer(request, {IBV_WC_RETRY_EXC_ERR});
    }
    request.is_doomed = true;
    QueuePair::deliver(packet);
}

// An adapter that places in order can only be late with the end.
void SendQueue::leave_gap(Request& request) {
    Packet& packet = request.packet;
    const QueuePair* target = QueuePair::find(packet.target_qp);
    if (!target) return;
    packet.gap_begin = below(request.size);
    packet.gap_end = target->adapter().profile.in_order
                         ? request.size
                         : packet.gap_begin + 1 + below(request.size - packet.gap_begin);
}

void SendQueue::on_answer(Request& request, Answer answer) {
    if (owner_.state == IBV_QPS_ERR) return;  // the target ended the stream; the request is gone
    const ibv_qp_attr& attributes = owner_.attributes();
    Adapter& adapter = owner_.adapter();
    if (answer.status == IBV_WC_SUCCESS) {
        adapter.count(Counter::kBytes, request.size);
        ++next_number_;
        ++delivered_;
        request.due = answer.arrival + hostile_delay();
        if (request.packet.gap_end == 0) return;
        // One packet of several can take a longer route, and later writes then pass it.
        ++open_gaps_;
        writes_may_pass_ = request.size > softhca::mtu_bytes(owner_.port().attr.active_mtu) &&
                           !QueuePair::find(request.packet.target_qp)->adapter().profile.in_order &&
                           !adapter.is_iwarp() && one_in(4);
        request.due += up_to(writes_may_pass_ ? 2ms : 20us);
    } else if (answer.status == IBV_WC_RNR_RETRY_EXC_ERR) {
        adapter.count(Counter::kRnrs);
        if (attributes.rnr_retry != kRnrRetryForGood &&
            request.rnr_retries++ >= attributes.rnr_retry)
            return end_with(answer.status);
        request.retries = 0;
        request.due = now() + rnr_delay(answer.rnr_timer);
    } else if (answer.status == IBV_WC_RETRY_EXC_ERR && request.retries <= attributes.retry_cnt) {
        // The last attempt gets its whole timeout too.
        adapter.count(Counter::kRetries);
        request.is_doomed |= ++request.retries > attributes.retry_cnt;
        request.due =
            attributes.timeout == 0 ? kNever : now() + 4096ns * (int64_t{1} << attributes.timeout);
    } else {
        end_with(answer.status);
    }
}

void SendQueue::retire_oldest() {
    Request& request = requests_.front();
    ibv_wc_status status = IBV_WC_SUCCESS;
    if (request.packet.gap_end != 0) {
        --open_gaps_;
        request.packet.part = Packet::Part::kGap;
        status =
            find_bytes(request) ? QueuePair::deliver(request.packet).status : IBV_WC_LOC_PROT_ERR;
        if (owner_.state == IBV_QPS_ERR) return;
    }
    --delivered_;
    complete_oldest(status);
    if (status != IBV_WC_SUCCESS) owner_.enter_error();
}

// Ends the request that is being attempted. Its failure acknowledges those before it.
void SendQueue::end_with(ibv_wc_status status) {
    while (delivered_ != 0) retire_oldest();
    if (owner_.state == IBV_QPS_ERR) return;
    complete_oldest(status);
    owner_.enter_error();
}

void SendQueue::complete_oldest(ibv_wc_status status) {
    const Request& request = requests_.front();
    ++unsignalled_;
    if (request.is_signalled || status != IBV_WC_SUCCESS) {
        ibv_wc completion{};
        completion.wr_id = request.id;
        completion.status = status;
        const ibv_wr_opcode opcode = request.packet.opcode;
        completion.opcode = opcode == IBV_WR_SEND                 ? IBV_WC_SEND
                            : opcode == IBV_WR_RDMA_WRITE         ? IBV_WC_RDMA_WRITE
                            : opcode == IBV_WR_RDMA_READ          ? IBV_WC_RDMA_READ
                            : opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP
                                                                  : IBV_WC_FETCH_ADD;
        completion.byte_len = request.packet.fetches() ? request.size : 0;
        completion.qp_num = owner_.qp_num;
        CompletionQueue::of(owner_.send_cq).push(completion, std::exchange(unsignalled_, 0), false);
    }
    requests_.pop_front();
}

// What was delivered but not yet acknowledged is flushed like the rest.
void SendQueue::flush() {
    while (!requests_.empty()) complete_oldest(IBV_WC_WR_FLUSH_ERR);
    delivered_ = open_gaps_ = 0;
}

void SendQueue::reset() {
    requests_.clear();
    delivered_ = open_gaps_ = next_number_ = slots_in_use_ = unsignalled_ = 0;
}

}  // namespace openib::sim
