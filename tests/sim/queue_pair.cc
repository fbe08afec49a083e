#include "tests/sim/queue_pair.h"

#include <cstring>

namespace openib::sim {
namespace {

using softhca::require;

constexpr Answer kNoAnswer{IBV_WC_RETRY_EXC_ERR};

void place(const Packet& packet, std::byte* target) {
    const auto copy = [&](size_t begin, size_t end) {
        if (begin < end) std::memmove(target + begin, packet.bytes.data() + begin, end - begin);
    };
    if (packet.part == Packet::Part::kGap) return copy(packet.gap_begin, packet.gap_end);
    copy(0, packet.gap_begin);
    copy(packet.gap_end, packet.bytes.size());
}

}  // namespace

QueuePair::QueuePair(ibv_pd* domain, const ibv_qp_init_attr& creation)
    : ibv_qp{}, own_receives_(creation.cap.max_recv_wr), sends_(*this, creation) {
    context = domain->context;
    owner().check_usable(FaultKind::kFailCreateQp);
    const softhca::DeviceProfile& device = adapter().profile;
    const bool is_connected = creation.qp_type == IBV_QPT_RC;
    require(is_connected || device.ud != softhca::Feature::kAbsent, EOPNOTSUPP);
    require(is_connected || device.ud == softhca::Feature::kWorks);
    require(std::cmp_less_equal(std::max(creation.cap.max_send_wr, creation.cap.max_recv_wr),
                                device.attr.max_qp_wr) &&
            creation.cap.max_inline_data <= device.max_inline);
    require(adapter().counts[static_cast<size_t>(Counter::kLiveQps)] < device.adapter_qps, ENOMEM);

    qp_context = creation.qp_context;
    pd = domain;
    send_cq = creation.send_cq;
    recv_cq = creation.recv_cq;
    srq = creation.srq;
    qp_type = creation.qp_type;
    Network& all = network();
    if (all.free_numbers.empty()) {
        all.free_numbers.push_back(all.queue_pairs.size());
        all.queue_pairs.push_back(nullptr);
    }
    qp_num = all.free_numbers.back();
    all.free_numbers.pop_back();
    all.queue_pairs[qp_num] = this;

    adapter().count(Counter::kCreatedQps);
    adapter().count(Counter::kLiveQps);
    Process& process = owner().process;
    process.connected_queue_pairs += is_connected;
    process.most_connected_queue_pairs =
        std::max(process.most_connected_queue_pairs, process.connected_queue_pairs);
}

QueuePair::~QueuePair() {
    reset();
    owner().events.discard(
        [this](const ibv_async_event& event) { return event.element.qp == this; });
    network().queue_pairs[qp_num] = nullptr;
    network().free_numbers.push_back(qp_num);
    adapter().count(Counter::kLiveQps, -1);
    owner().process.connected_queue_pairs -= qp_type == IBV_QPT_RC;
}

QueuePair* QueuePair::find(uint32_t number) {
    const std::vector<QueuePair*>& all = network().queue_pairs;
    return number < all.size() ? all[number] : nullptr;
}

void QueuePair::modify(const ibv_qp_attr& wanted, int fields) {
    const ibv_qp_state to = fields & IBV_QP_STATE ? wanted.qp_state : state;
    if (to == IBV_QPS_ERR) return enter_error();
    if (to == IBV_QPS_RESET) return reset();
    owner().check_usable(FaultKind::kFailModifyQp);
    require(state != IBV_QPS_ERR && (to == state + 1 || (to == state && to != IBV_QPS_RTR) ||
                                     (adapter().is_iwarp() && to >= state)));
    if (fields & IBV_QP_AV) require(port().accepts_address(wanted.ah_attr));
    apply(wanted, fields);
    state = to;
}

void QueuePair::apply(const ibv_qp_attr& wanted, int fields) {
    const auto copy = [&](int field, auto member) {
        if (fields & field) attributes_.*member = wanted.*member;
    };
    copy(IBV_QP_PORT, &ibv_qp_attr::port_num);
    copy(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
    copy(IBV_QP_QKEY, &ibv_qp_attr::qkey);
    copy(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
    copy(IBV_QP_AV, &ibv_qp_attr::ah_attr);
    copy(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
    copy(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
    copy(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
    copy(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
    copy(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
    copy(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
    copy(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
}

void QueuePair::start_stream(const ibv_qp_attr& connected, bool has_accepted) {
    require(state < IBV_QPS_RTS);
    apply(connected, ~0);
    state = IBV_QPS_RTS;
    must_listen_first_ = has_accepted;
}

void QueuePair::raise(ibv_event_type event) { owner().events.push({{.qp = this}, event}); }

void QueuePair::enter_error(std::optional<ibv_event_type> event) {
    if (std::exchange(state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
    sends_.flush();
    if (event) raise(*event);
    flush_receives();
    if (srq) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
    end_stream();
}

void QueuePair::flush_receives() {
    for (const Receive& receive : std::exchange(own_receives_.posted, {})) {
        ibv_wc flushed{};
        flushed.wr_id = receive.id;
        flushed.status = IBV_WC_WR_FLUSH_ERR;
        flushed.qp_num = qp_num;
        CompletionQueue::of(recv_cq).push(flushed, 0, false);
    }
}

// An iWARP connection is a TCP stream, so the peer learns of its end if the path works.
void QueuePair::end_stream() {
    QueuePair* peer = adapter().is_iwarp() ? find(attributes_.dest_qp_num) : nullptr;
    if (peer && peer->attributes_.dest_qp_num == qp_num &&
        peer->attributes_.sq_psn == attributes_.rq_psn &&
        softhca::reaches(port(), attributes_.ah_attr, peer->port()))
        peer->enter_error();
}

void QueuePair::reset() {
    state = IBV_QPS_ERR;
    end_stream();
    state = IBV_QPS_RESET;
    attributes_ = {};
    must_listen_first_ = false;
    received_ = 0;
    own_receives_.posted.clear();
    sends_.reset();
    CompletionQueue::of(send_cq).purge(qp_num);
    if (recv_cq != send_cq) CompletionQueue::of(recv_cq).purge(qp_num);
}

bool QueuePair::takes_posts() const {
    return state != IBV_QPS_RESET && (state != IBV_QPS_ERR || adapter().profile.posts_after_error);
}

int QueuePair::post_sends(ibv_send_wr* request, ibv_send_wr** refused) {
    for (; request; request = request->next) {
        *refused = request;
        if (!takes_posts() || state < IBV_QPS_RTS) return EINVAL;
        if (const int error = sends_.post(*request)) return error;
    }
    return 0;
}

int QueuePair::post_receives(ibv_recv_wr* request, ibv_recv_wr** refused) {
    *refused = request;
    if (srq || !takes_posts()) return EINVAL;
    const int error = own_receives_.post(request, refused);
    if (state == IBV_QPS_ERR) flush_receives();
    return error;
}

Answer QueuePair::deliver(const Packet& packet) {
    QueuePair* target = find(packet.target_qp);
    if (!target || !target->hears(packet)) return kNoAnswer;
    Answer answer = packet.opcode == IBV_WR_SEND         ? target->take_send(packet)
                    : packet.opcode == IBV_WR_RDMA_WRITE ? target->take_write(packet)
                                                         : target->take_fetch(packet);
    if (answer.status != IBV_WC_SUCCESS || packet.type == IBV_QPT_UD ||
        packet.part == Packet::Part::kGap || packet.part == Packet::Part::kCutOff)
        return answer;
    ++target->received_;
    if (std::exchange(target->must_listen_first_, false)) target->sends_.wake();
    answer.arrival = target->adapter().transmit(target->attributes_.port_num,
                                                packet.fetches() ? packet.bytes.size() : 0);
    return answer;
}

bool QueuePair::hears(const Packet& packet) const {
    if (qp_type != packet.type || (state != IBV_QPS_RTR && state != IBV_QPS_RTS) ||
        !softhca::reaches(*packet.source, packet.address, port()) ||
        !softhca::pkeys_match(packet.pkey, port().pkey(attributes_.pkey_index)))
        return false;
    if (qp_type == IBV_QPT_UD) return packet.qkey == attributes_.qkey;
    return attributes_.dest_qp_num == packet.source_qp && attributes_.rq_psn == packet.first_psn &&
           (packet.part == Packet::Part::kGap || packet.number == received_) &&
           softhca::reaches(port(), attributes_.ah_attr, *packet.source);
}

Answer QueuePair::refuse(ibv_wc_status status) {
    enter_error(status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    return {status};
}

Answer QueuePair::take_send(const Packet& packet) {
    const bool is_datagram = qp_type == IBV_QPT_UD;
    std::deque<Receive>& posted =
        (srq ? static_cast<SharedReceiveQueue*>(srq)->receives : own_receives_).posted;
    if (posted.empty()) {
        network().datagrams_without_receive += is_datagram;
        if (adapter().is_iwarp()) return refuse(IBV_WC_REM_OP_ERR);
        return {IBV_WC_RNR_RETRY_EXC_ERR, attributes_.min_rnr_timer};
    }
    const bool takes_newest = (is_datagram || srq) && network().saves_memory;
    const Receive receive = takes_newest ? posted.back() : posted.front();
    const size_t header = is_datagram ? sizeof(ibv_grh) : 0;
    std::byte* room = owner().translate(receive.room, false, IBV_ACCESS_LOCAL_WRITE);
    if (!room) fail("a posted receive is not registered");
    if (header + packet.bytes.size() > receive.room.length) fail("a receive is too short");
    place(packet, room + header);
    if (packet.part == Packet::Part::kCutOff) return {};
    takes_newest ? posted.pop_back() : posted.pop_front();

    ibv_wc completion{};
    completion.wr_id = receive.id;
    completion.opcode = IBV_WC_RECV;
    completion.byte_len = header + packet.bytes.size();
    completion.qp_num = qp_num;
    completion.src_qp = packet.source_qp;
    completion.slid = packet.source->attr.lid;
    CompletionQueue::of(recv_cq).push(completion, 0, packet.solicited);
    return {};
}

std::byte* QueuePair::target_of(const Packet& packet, unsigned access) const {
    if (!(attributes_.qp_access_flags & access)) return nullptr;
    return owner().translate(
        {packet.remote_address, static_cast<uint32_t>(packet.bytes.size()), packet.remote_key},
        true, access);
}

Answer QueuePair::take_write(const Packet& packet) {
    if (packet.bytes.empty()) return {};
    std::byte* target = target_of(packet, IBV_ACCESS_REMOTE_WRITE);
    if (!target) return refuse(IBV_WC_REM_ACCESS_ERR);
    place(packet, target);
    owner().process.note_activity();
    return {};
}

Answer QueuePair::take_fetch(const Packet& packet) {
    if (packet.bytes.empty()) return {};
    const bool is_atomic = packet.opcode != IBV_WR_RDMA_READ;
    if (is_atomic && (adapter().profile.atomics != softhca::Feature::kWorks ||
                      packet.remote_address % sizeof(uint64_t) != 0))
        return refuse(IBV_WC_REM_INV_REQ_ERR);
    std::byte* target =
        target_of(packet, is_atomic ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ);
    if (!target) return refuse(IBV_WC_REM_ACCESS_ERR);
    std::memmove(packet.bytes.data(), target, packet.bytes.size());
    if (!is_atomic) return {};
    uint64_t& word = *reinterpret_cast<uint64_t*>(target);
    if (packet.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        word += packet.compare_or_add;
    } else if (word == packet.compare_or_add) {
        word = packet.swap;
    }
    return {};
}

}  // namespace openib::sim
