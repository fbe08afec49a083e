// The connection manager's event channels and identifiers. A packet is acted on when the program
// asks for the next event. Everything runs under the channel's mutex, which comes before all
// others.
#pragma once

#include <rdma/rdma_cma.h>

#include "contrib/softhca/cm_network.h"

namespace softhca {

class CmId;

struct CmEvent : rdma_cm_event {
    Unacknowledged* pending = nullptr;
    std::array<uint8_t, 255> data{};
};

class CmChannel : public rdma_event_channel {
public:
    explicit CmChannel(std::shared_ptr<Fabric> shared_fabric);
    ~CmChannel();
    CmChannel(const CmChannel&) = delete;
    CmChannel& operator=(const CmChannel&) = delete;

    // Takes the mutex itself, once it has finished waiting.
    CmEvent* next_event();
    void add_binding(const CmBinding& binding);
    void remove_bindings(uint64_t serial);
    void forget(uint64_t serial);

    std::mutex mutex;
    const std::shared_ptr<Fabric> fabric;
    Bell bell;
    Node& node;
    std::map<uint64_t, CmId*> ids;
    uint64_t last_serial = 0;

private:
    void turn_away(const CmPacket& packet);

    Heap heap_;
    Heap::Owned<CmOffice> office_;
};

class CmId : public rdma_cm_id {
public:
    CmId(CmChannel& owner, void* user_context);
    static CmId& of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }
    CmChannel& owner() { return owner_; }

    // In cm_address.cc.
    void bind(const sockaddr& address);
    void listen();
    void resolve_address(const sockaddr* source, const sockaddr& destination, Duration timeout);
    void resolve_route();

    // In cm_connection.cc.
    void connect(const rdma_conn_param* parameters);
    void accept(const rdma_conn_param* parameters);
    void establish();
    void reject(const void* data, uint8_t length);
    void disconnect();
    // Tells the peer, and takes the identifier off its channel.
    void close();
    std::unique_ptr<CmEvent> receive(const CmPacket& packet);

    // In cm_queue_pair.cc.
    int qp_attributes(ibv_qp_attr& attr) const;
    void move_qp(ibv_qp_state state);

    [[nodiscard]] const ibv_ece& remote_ece() const { return theirs_.ece; }

    ibv_ece local_ece{};
    uint8_t tos = 0;
    uint8_t ack_timeout = 17;
    Unacknowledged unacknowledged;

private:
    enum class State : uint8_t {
        kIdle,
        kBound,
        kListening,
        kResolving,
        kAddressResolved,
        kRouteResolved,
        kConnecting,  // sent a request
        kResponded,   // got the reply, and waits for rdma_establish
        kRequested,   // got a request
        kAccepted,    // sent the reply
        kConnected,
        kDisconnecting,  // waits for the peer to disconnect too
        kPeerLeft,       // has yet to answer the peer's disconnection
        kClosed,
    };
    // Timers run without the channel's mutex. One does nothing once its token has been dropped.
    using Token = std::shared_ptr<bool>;

    void attach(const LocalPort& port);
    void reserve_port(bool listening);
    void show_addresses();
    void describe_path(ibv_mtu mtu);
    void report(rdma_cm_event_type type, int status = 0, Duration delay = {});

    [[nodiscard]] bool is_iwarp() const { return local_.context->is_iwarp(); }
    [[nodiscard]] const CmProfile& settings() const { return local_.context->profile().cm; }
    [[nodiscard]] CmPacket packet_for_peer(CmKind kind) const;
    CmPacket offer(CmKind kind, const rdma_conn_param* parameters);
    void enter(State state);
    void watch_peer();
    std::unique_ptr<CmEvent> receive_request(const CmPacket& packet);
    std::unique_ptr<CmEvent> receive_reply(const CmPacket& packet);
    std::unique_ptr<CmEvent> receive_ending(const CmPacket& packet);
    std::unique_ptr<CmEvent> make_event(rdma_cm_event_type type, const CmPacket& packet);

    void start_qp();
    void start_iwarp_qp(bool accepting);
    void stop_qp();

    CmChannel& owner_;
    State state_ = State::kIdle;
    LocalPort local_;
    CmEndpoint self_;
    CmEndpoint peer_;
    ibv_sa_path_rec path_{};
    CmPacket ours_;    // our request or reply
    CmPacket theirs_;  // and the peer's
    Token deadline_;
    Token watch_;
};

// A consumer's refusal, and a request for a port on which nothing listens.
inline constexpr int kRejectedByConsumer = 28;
inline constexpr int kInvalidServiceId = 8;

}  // namespace softhca
