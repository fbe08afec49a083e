// A link's creation, connection and end.
#include "btl_openib/base/error.h"
#include "btl_openib/connect/link.h"

namespace openib {
namespace {

constexpr uint32_t kSharedQueueCredits = 128;
constexpr uint32_t kLongestSignalInterval = 128;
constexpr uint32_t kLeastSendDepth = Link::kReservedSlots + 1;
// For adapters that flush nothing, or send no event for the last receive. There, destroying the
// queue pair is what fences it.
constexpr auto kLongestDrain = std::chrono::milliseconds(100);

}  // namespace

Link::Link(LinkCommons& commons, Chore& owner, Port& port, DeviceQueues& queues, const Path& path,
           uint64_t id, bool initiator)
    : device_index(queues.device.index),
      owner(owner),
      port(port),
      queues(queues),
      path(path),
      id(id),
      initiator(initiator),
      psn(random_word() & 0xffffff),
      reads_in_flight(std::max<uint8_t>(
          std::min({commons.config.reads_in_flight, queues.device.limits.max_reads_as_initiator,
                    queues.device.limits.max_reads_as_target}),
          1)),
      commons_(commons) {
    queues.open();
    try {
        create_queue_pair();
    } catch (const std::exception&) {
        queues.unclaim(cq_, cq_entries_);
        throw;
    }
    if (commons.free_slots.empty()) {
        commons.free_slots.push_back(commons.by_slot.size());
        commons.by_slot.emplace_back();
    }
    slot_ = commons.free_slots.back();
    commons.free_slots.pop_back();
    commons.by_slot[slot_] = this;
    queues.links[qp->qp_num] = this;

    granted = receive_depth_;
    if (queues.shared_queue()) return;
    own_receives_.resize(receive_depth_);
    for (Buffer*& buffer : own_receives_) {
        buffer = commons.receive_pool.take_beyond_cap();
        post_receive(buffer);
    }
}

Link::~Link() {
    if (qp) {
        stop_counting();
        destroy_queue_pair(false);
        reclaim();
    }
    for (Buffer* buffer : own_receives_) release(buffer);
}

void Link::create_queue_pair() {
    const DeviceLimits& limits = queues.device.limits;
    ibv_srq* shared = queues.shared_queue();
    const uint32_t deepest = std::min(limits.max_qp_depth, limits.max_cq_depth / 2);
    depth_ = std::min(std::max(commons_.config.send_depth, kLeastSendDepth), deepest);
    receive_depth_ =
        shared ? kSharedQueueCredits : std::min(commons_.budget.receives_per_link, deepest);
    if (depth_ < kLeastSendDepth || receive_depth_ < kLeastReceives) {
        throw Error("the adapter's queues are too short: 6 requests and 12 completions are needed");
    }
    signal_interval_ = std::clamp((depth_ - kReservedSlots) / 2, 1U, kLongestSignalInterval);
    const uint32_t own_receives = shared ? 0 : receive_depth_;
    commons_.receive_pool.reserve(own_receives);
    // An error flushes the unsignalled requests too.
    cq_entries_ = depth_ + own_receives;
    cq_ = queues.claim(cq_entries_);

    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = cq_;
    creation.srq = shared;
    creation.qp_type = IBV_QPT_RC;
    creation.cap = {depth_, own_receives, 1, shared ? 0U : 1U, limits.max_inline};
    handle_.reset(created(ibv_create_qp(queues.device.domain.get(), &creation), "ibv_create_qp"));
    qp = handle_.get();
    max_inline = std::min(limits.max_inline, creation.cap.max_inline_data);

    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_INIT;
    attributes.port_num = port.number;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    if (limits.atomics) attributes.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
    int fields = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (!queues.device.iwarp) {
        const auto index = port.pkey_index(path.pkey);
        if (!index) throw Error("the port does not hold the path's partition key");
        attributes.pkey_index = *index;
        fields |= IBV_QP_PKEY_INDEX;
    }
    succeeded(ibv_modify_qp(qp, &attributes, fields), "ibv_modify_qp to INIT");
}

void Link::connect(uint32_t remote_qpn, uint32_t remote_psn) {
    const QueuePairConfig& config = commons_.config;
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTR;
    attributes.ah_attr = address_vector(port, path, config);
    attributes.path_mtu = static_cast<ibv_mtu>(path.mtu);
    attributes.dest_qp_num = remote_qpn;
    attributes.rq_psn = remote_psn;
    attributes.max_dest_rd_atomic = reads_in_flight;
    attributes.min_rnr_timer = config.min_rnr_timer;
    succeeded(ibv_modify_qp(qp, &attributes,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
              "ibv_modify_qp to RTR");

    attributes.qp_state = IBV_QPS_RTS;
    attributes.sq_psn = psn;
    attributes.timeout = config.ack_timeout;
    attributes.retry_cnt = config.retry_count;
    attributes.rnr_retry = config.rnr_retry;
    attributes.max_rd_atomic = reads_in_flight;
    succeeded(ibv_modify_qp(qp, &attributes,
                            IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
              "ibv_modify_qp to RTS");
}

void Link::enter_greeting() {
    state = State::kGreeting;
    greeted_at = Clock::now();
    // iWARP demands that the initiator speaks first.
    hello_due = initiator;
    exposed = initiator;
    commons_.agenda.add(owner);
}

void Link::enter_ready() {
    state = State::kReady;
    hello_due = hello_due || !initiator;
    exposed = true;
    was_ready = true;
    ++commons_.counters.connections;
    commons_.agenda.add_urgent(owner);
}

void Link::fail(std::string why, bool is_fatal) {
    if (is_fatal && !fatal) {  // a failed completion explains an event that came before it
        fatal = true;
        cause = why;
    }
    if (state == State::kFailing && cause == kFlushed && !why.empty()) cause = why;
    if (!alive()) return;
    stop_counting();
    state = State::kFailing;
    failed_at = Clock::now();
    fast_until = posted;
    cause = std::move(why);
    commons_.agenda.add_urgent(owner);
}

void Link::stop_counting() {
    if (ready()) --commons_.counters.connections;
}

void Link::start_draining(Time now) {
    state = State::kDraining;
    drain_deadline_ = now;
    if (carrier_state && carrier_state->busy()) return;
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    in_error_ = ibv_modify_qp(qp, &attributes, IBV_QP_STATE) == 0;
    if (carrier_state) carrier_state->disconnect();
    if ((!was_ready && posted == 0) || queues.dead) return;
    drain_deadline_ = now + kLongestDrain;
    if (was_ready && free_slots() != 0) post_confirming_read();
}

// The adapter has given back every request, so it can touch none of our memory for this link.
bool Link::flushed() const {
    return in_error_ && completed == posted &&
           (queues.shared_queue() ? last_receive_seen : receives == own_receives_posted_);
}

bool Link::drained(Time now) const {
    if (carrier_state && carrier_state->busy()) return false;
    return now >= drain_deadline_ || flushed();
}

void Link::destroy_queue_pair(bool in_haste) {
    if (carrier_state && carrier_state->busy()) {
        // Only at shutdown. The process is better off without them than waiting for TCP to give up.
        static_cast<void>(handle_.release());
        static_cast<void>(carrier_state.release());
    }
    if (in_haste && handle_ && flushed()) queues.destroy_later(std::move(handle_));
    handle_.reset();
    carrier_state.reset();
    qp = nullptr;
    exposed = false;
    state = State::kFencing;
}

void Link::reclaim() {
    std::erase_if(queues.links, [this](const auto& entry) { return entry.second == this; });
    queues.unclaim(cq_, cq_entries_);
    commons_.by_slot[slot_] = nullptr;
    commons_.free_slots.push_back(slot_);
    while (Buffer* buffer = held_.pop()) release(buffer);
}

}  // namespace openib
