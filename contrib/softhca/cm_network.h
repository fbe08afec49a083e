// How the connection manager's packets find their way. Nothing here touches a real network.
#pragma once

#include <sys/socket.h>

#include "contrib/softhca/context.h"

namespace softhca {

// An IP address in the form of a GID, and a port. A zero address is the wildcard.
struct SocketAddress {
    ibv_gid ip{};
    uint16_t port = 0;
    sa_family_t family = AF_INET;

    static SocketAddress from(const sockaddr& address);
    [[nodiscard]] sockaddr_storage to_sockaddr() const;
};

// Where one identifier can be reached.
struct CmEndpoint {
    uint64_t channel = 0;  // a node
    uint64_t serial = 0;
    uint64_t device = 0;  // a node
    SocketAddress address;
};

enum class CmKind : uint8_t {
    // From a peer.
    kRequest,
    kReply,
    kReady,
    kReject,
    kDisconnect,
    // From the identifier's own side.
    kEvent,
    kTimeout,
    kPeerGone,
};

struct CmPacket {
    CmKind kind = CmKind::kEvent;
    CmEndpoint from{};
    CmEndpoint to{};
    int event = 0;
    int status = 0;
    uint32_t qp_number = 0;
    uint32_t psn = 0;
    ibv_ece ece{};
    ibv_mtu mtu = IBV_MTU_256;
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t retry_count = 0;
    uint8_t rnr_retry_count = 0;
    uint8_t srq = 0;
    uint8_t tos = 0;
    uint8_t data_length = 0;
    std::array<uint8_t, 255> data{};
};

// A bound port. A wildcard has one for each device.
struct CmBinding {
    CmEndpoint endpoint;
    uint64_t guid = 0;
    bool listening = false;
};

// An event channel's part of the segment.
struct CmOffice {
    explicit CmOffice(const Bell& bell) : mailbox(bell) {}
    // These two are under the node's `inbound`.
    uint32_t binding_count = 0;
    std::array<CmBinding, 64> bindings{};
    Mailbox<CmPacket, 4096> mailbox;
};

// A port of this process, with one of its addresses.
struct LocalPort {
    Context* context = nullptr;
    uint8_t number = 0;
    uint8_t gid_index = 0;
    ibv_gid ip{};

    [[nodiscard]] Port snapshot() const;
    [[nodiscard]] ibv_ah_attr route_to(const ibv_gid& destination, uint8_t tos = 0) const;
};

// Like librdmacm, this opens each device once for the whole process.
std::vector<Context*> cm_contexts(const std::shared_ptr<Fabric>& fabric);
// Under the process's mutex. It keeps those on which the program still has objects.
void close_unused_cm_contexts(const Fabric& fabric);
// RoCE v2 comes before v1.
std::vector<LocalPort> local_ports(const std::shared_ptr<Fabric>& fabric);

// The number of the device's port that answers to `destination` from there, or 0.
uint8_t answering_port(const LocalPort& from, const ibv_gid& destination, uint64_t device);
bool anyone_answers(const LocalPort& from, const ibv_gid& destination);
std::vector<CmBinding> bindings_of_port(Fabric& fabric, uint16_t port);

void post_packet(Fabric& fabric, const CmPacket& packet);
// Keeps trying, until the connection manager's time-out, while the link does not work.
void transmit(const LocalPort& from, const CmPacket& packet, Duration delay = {});

}  // namespace softhca
