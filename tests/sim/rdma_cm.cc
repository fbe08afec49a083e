// librdmacm, for a program that makes its own queue pairs: InfiniBand's three-way handshake on
// RoCE, and a two-way one on iWARP.
#include <rdma/rdma_cma.h>

#include <cstring>

#include "tests/sim/queue_pair.h"

namespace openib::sim {
namespace {

constexpr Duration kCmRetryInterval = 250ms;
constexpr Duration kLongestLookUp = 3s;
constexpr int kRejectedByConsumer = 28;

struct CmEvent : rdma_cm_event {
    std::vector<std::byte> data;
};

struct CmChannel : rdma_event_channel {
    EventFile<std::unique_ptr<CmEvent>> events;
};

ibv_gid gid_in(const sockaddr& address) {
    if (address.sa_family == AF_INET)
        return softhca::gid_of_ipv4(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr);
    return std::bit_cast<ibv_gid>(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

void copy_address(sockaddr_storage& to, const sockaddr& from) {
    std::memcpy(&to, &from, from.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
}

// The program's reference is `kept_`, and a message on its way holds weak ones.
class CmId : public rdma_cm_id, public std::enable_shared_from_this<CmId> {
public:
    static CmId& create(rdma_event_channel* events, void* user_context) {
        const auto id = std::make_shared<CmId>();
        id->channel = events;
        id->context = user_context;
        return *(id->kept_ = id);
    }

    static CmId& of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }

    void bind(const sockaddr& address) {
        static uint16_t last_port = 0;
        copy_address(route.addr.src_storage, address);
        in_port_t& number = route.addr.src_sin.sin_port;
        if (number == 0) number = htons(1024 + ++last_port % 60'000);
        for (const auto& adapter : network().adapters) {
            for (port_num = 1; port_num <= adapter->profile.ports.size(); ++port_num) {
                const auto type = adapter->is_iwarp() ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2;
                gid_index_ = adapter->port(port_num).index_of(gid_in(address), type);
                if (gid_index_ < 0 || !adapter->profile.cm.present) continue;
                adapter_ = adapter;
                device_.device = adapter.get();
                verbs = &device_;
                return;
            }
        }
        throw softhca::Failure(ENODEV);
    }

    void listen() { listeners().push_back(this); }

    void resolve_address(const sockaddr& remote, Duration timeout) {
        copy_address(route.addr.dst_storage, remote);
        if (chance(settings().lookup_failure_rate))
            return report(RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
        transmit(
            0s, std::min(timeout, kLongestLookUp),
            [](CmId& self) { self.report(RDMA_CM_EVENT_ADDR_RESOLVED); },
            [](CmId& self) { self.report(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT); });
    }

    void connect(const rdma_conn_param& parameters) {
        offer(parameters);
        await_answer(State::kConnecting);
        transmit(0s, settings().timeout, [](CmId& self) { self.find_listener(); });
    }

    void accept(const rdma_conn_param& parameters) {
        if (adapter_->is_iwarp()) adapter_->await_command();
        softhca::require(state_ == State::kRequested);
        offer(parameters);
        if (adapter_->is_iwarp()) {
            start_stream(true);
        } else {
            await_answer(State::kAccepted);
        }
        tell_peer(settings().accept_delay, [self = weak_from_this(), ours = ours_](CmId& peer) {
            peer.on_reply(self, ours);
        });
    }

    void establish() {
        softhca::require(state_ == State::kResponded);
        state_ = State::kConnected;
        tell_peer(0s, [](CmId& peer) {
            if (peer.state_ != State::kAccepted) return;
            peer.state_ = State::kConnected;
            peer.report(RDMA_CM_EVENT_ESTABLISHED);
        });
    }

    // Rejects or disconnects.
    void end() {
        if (state_ == State::kIdle || std::exchange(state_, State::kEnded) == State::kEnded) return;
        stop_stream();
        tell_peer(0s, [](CmId& peer) { peer.on_peer_ended(); });
    }

    void destroy() {
        end();
        std::erase(listeners(), this);
        std::vector<CmId*> unseen;
        events().discard([&](const auto& event) {
            if (event->listen_id == this) unseen.push_back(&of(event->id));
            return event->id == this || event->listen_id == this;
        });
        for (CmId* request : unseen) request->destroy();
        const auto last = std::move(kept_);
    }

    // Gives the fields that it has set.
    int describe(ibv_qp_attr& attributes) const {
        const ibv_qp_state state = attributes.qp_state;
        attributes = connected_attributes();
        attributes.qp_state = state;
        if (adapter_->is_iwarp())
            return IBV_QP_PORT | (state == IBV_QPS_RTS ? 0 : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS);
        if (state == IBV_QPS_INIT)
            return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        softhca::require(state_ > State::kConnecting && state_ < State::kEnded);
        if (state == IBV_QPS_RTR)
            return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC;
    }

    void report(rdma_cm_event_type type, int status = 0, CmId* listener = nullptr) {
        auto event = std::make_unique<CmEvent>();
        event->id = this;
        event->listen_id = listener;
        event->event = type;
        event->status = status;
        event->data = std::exchange(theirs_.data, {});
        event->param.conn.private_data = event->data.empty() ? nullptr : event->data.data();
        event->param.conn.private_data_len = event->data.size();
        events().push(std::move(event));
    }

private:
    enum class State : uint8_t {
        kIdle,
        kConnecting,
        kRequested,
        kResponded,
        kAccepted,
        kConnected,
        kEnded
    };

    struct Offer {
        uint32_t queue_pair = 0;
        uint32_t psn = 0;
        uint8_t retries = 0;
        uint8_t rnr_retries = 0;
        std::vector<std::byte> data;
    };

    using Step = std::function<void(CmId&)>;

    static std::vector<CmId*>& listeners() {
        static std::vector<CmId*> all;
        return all;
    }

    EventFile<std::unique_ptr<CmEvent>>& events() {
        return static_cast<CmChannel*>(channel)->events;
    }
    const softhca::CmProfile& settings() const { return adapter_->profile.cm; }

    ibv_ah_attr route_to_peer() const {
        ibv_ah_attr address{};
        address.is_global = 1;
        address.port_num = port_num;
        address.grh.dgid = gid_in(route.addr.dst_addr);
        address.grh.sgid_index = gid_index_;
        address.grh.hop_limit = 64;
        return address;
    }

    ibv_qp_attr connected_attributes() const {
        ibv_qp_attr attributes{};
        attributes.port_num = port_num;
        attributes.qp_access_flags =
            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        attributes.ah_attr = route_to_peer();
        attributes.path_mtu = adapter_->port(port_num).attr.active_mtu;
        attributes.dest_qp_num = theirs_.queue_pair;
        attributes.rq_psn = theirs_.psn;
        attributes.sq_psn = ours_.psn;
        attributes.timeout = 16;  // with 7 retries, a stream outlasts two seconds of silence
        attributes.retry_cnt = adapter_->is_iwarp() ? 7 : ours_.retries;
        attributes.rnr_retry = theirs_.rnr_retries;
        return attributes;
    }

    void offer(const rdma_conn_param& parameters) {
        const auto* data = static_cast<const std::byte*>(parameters.private_data);
        ours_ = {parameters.qp_num,
                 ours_.psn,
                 parameters.retry_count,
                 parameters.rnr_retry_count,
                 {data, data + parameters.private_data_len}};
    }

    // Calls `act` after the delay, or as soon after it as the path to the peer works.
    static void when_reachable(const std::shared_ptr<Adapter>& from, const ibv_ah_attr& address,
                               Duration delay, Time deadline,
                               const std::function<void(bool)>& act) {
        at(now() + delay + 10us + up_to(40us), [=] {
            const bool works = network().route(from->port(address.port_num), address).first;
            if (works || now() >= deadline) return act(works);
            when_reachable(from, address, std::min(kCmRetryInterval, deadline - now()), deadline,
                           act);
        });
    }

    void transmit(Duration delay, Duration patience, const Step& arrived, const Step& failed = {}) {
        when_reachable(adapter_, route_to_peer(), delay, now() + patience,
                       [=, weak = weak_from_this()](bool works) {
                           const auto self = weak.lock();
                           const Step& step = works ? arrived : failed;
                           if (self && step) step(*self);
                       });
    }

    // The message outlives this identifier.
    void tell_peer(Duration delay, const Step& arrived) {
        when_reachable(adapter_, route_to_peer(), delay, now() + delay + settings().timeout,
                       [=, weak = peer_](bool works) {
                           if (const auto peer = weak.lock(); peer && works) arrived(*peer);
                       });
    }

    void await_answer(State state) {
        state_ = state;
        at(now() + settings().timeout, [state, weak = weak_from_this()] {
            const auto self = weak.lock();
            if (!self || self->state_ != state) return;
            self->end();
            self->report(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
        });
    }

    void find_listener() {
        if (state_ != State::kConnecting) return;
        const auto listener = std::ranges::find_if(listeners(), [this](const CmId* other) {
            return other->route.addr.src_sin.sin_port == route.addr.dst_sin.sin_port &&
                   softhca::same_gid(gid_in(other->route.addr.src_addr),
                                     gid_in(route.addr.dst_addr));
        });
        if (listener == listeners().end()) return on_peer_ended();
        CmId& request = create((*listener)->channel, (*listener)->context);
        request.bind(route.addr.dst_addr);
        request.route.addr.dst_storage = route.addr.src_storage;
        request.state_ = State::kRequested;
        request.theirs_ = ours_;
        request.ours_.retries = ours_.retries;
        request.peer_ = weak_from_this();
        peer_ = request.weak_from_this();
        request.report(RDMA_CM_EVENT_CONNECT_REQUEST, 0, *listener);
    }

    void on_reply(const std::weak_ptr<CmId>& from, const Offer& reply) {
        if (state_ != State::kConnecting) return;
        peer_ = from;
        theirs_ = reply;
        state_ = State::kResponded;
        if (!adapter_->is_iwarp()) return report(RDMA_CM_EVENT_CONNECT_RESPONSE);
        if (softhca::zero_or_errno([this] { start_stream(false); }) == 0) return;
        end();
        report(RDMA_CM_EVENT_CONNECT_ERROR, -EINVAL);
    }

    void on_peer_ended() {
        const State before = std::exchange(state_, State::kEnded);
        if (before == State::kEnded) return;
        stop_stream();
        if (before != State::kConnected) return report(RDMA_CM_EVENT_REJECTED, kRejectedByConsumer);
        report(RDMA_CM_EVENT_DISCONNECTED);
    }

    void start_stream(bool has_accepted) {
        QueuePair* own = QueuePair::find(ours_.queue_pair);
        softhca::require(own && &own->adapter() == adapter_.get());
        own->start_stream(connected_attributes(), has_accepted);
        state_ = State::kConnected;
        report(RDMA_CM_EVENT_ESTABLISHED);
    }

    void stop_stream() const {
        QueuePair* own = adapter_->is_iwarp() ? QueuePair::find(ours_.queue_pair) : nullptr;
        if (own && own->attributes().sq_psn == ours_.psn) own->enter_error();
    }

    std::shared_ptr<CmId> kept_;
    std::weak_ptr<CmId> peer_;
    std::shared_ptr<Adapter> adapter_;
    ibv_context device_{};
    int gid_index_ = -1;
    State state_ = State::kIdle;
    Offer ours_{0, static_cast<uint32_t>(1 + below(0xffffff)), 0, 0, {}};
    Offer theirs_;
};

}  // namespace

extern "C" {

rdma_event_channel* rdma_create_event_channel() {
    auto* channel = new CmChannel{};
    channel->fd = channel->events.fd();
    return channel;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    delete static_cast<CmChannel*>(channel);
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
    auto next = static_cast<CmChannel*>(channel)->events.pop();
    if (next) *event = next->release();
    if (!next) errno = EAGAIN;
    return next ? 0 : -1;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
    delete static_cast<CmEvent*>(event);
    return 0;
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space /*space*/) {
    *id = &CmId::create(channel, context);
    return 0;
}

int rdma_destroy_id(rdma_cm_id* id) {
    CmId::of(id).destroy();
    return 0;
}

int rdma_set_option(rdma_cm_id* /*id*/, int /*level*/, int /*name*/, void* /*value*/,
                    size_t /*size*/) {
    return 0;
}

int rdma_get_remote_ece(rdma_cm_id* /*id*/, ibv_ece* ece) {
    *ece = {};
    return 0;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
    return softhca::zero_or_minus_one([&] { CmId::of(id).bind(*address); });
}

__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }

int rdma_listen(rdma_cm_id* id, int /*backlog*/) {
    CmId::of(id).listen();
    return 0;
}

int rdma_resolve_addr(rdma_cm_id* id, sockaddr* local, sockaddr* remote, int milliseconds) {
    return softhca::zero_or_minus_one([&] {
        CmId::of(id).bind(*local);
        CmId::of(id).resolve_address(*remote, milliseconds * 1ms);
    });
}

int rdma_resolve_route(rdma_cm_id* id, int /*milliseconds*/) {
    CmId::of(id).report(RDMA_CM_EVENT_ROUTE_RESOLVED);
    return 0;
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attributes, int* fields) {
    return softhca::zero_or_minus_one([&] { *fields = CmId::of(id).describe(*attributes); });
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* parameters) {
    CmId::of(id).connect(*parameters);
    return 0;
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* parameters) {
    return softhca::zero_or_minus_one([&] { CmId::of(id).accept(*parameters); });
}

int rdma_establish(rdma_cm_id* id) {
    return softhca::zero_or_minus_one([&] { CmId::of(id).establish(); });
}

int rdma_reject(rdma_cm_id* id, const void* /*data*/, uint8_t /*size*/) {
    CmId::of(id).end();
    return 0;
}

int rdma_disconnect(rdma_cm_id* id) {
    CmId::of(id).end();
    return 0;
}

}  // extern "C"

}  // namespace openib::sim
