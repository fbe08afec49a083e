#include "tests/verbs/cm_rig.h"

#include <arpa/inet.h>

#include <cstring>

namespace verbs_test {
namespace {

void start_qp(rdma_cm_id* id, Host& host) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        ibv_qp_attr attr{};
        attr.qp_state = state;
        int mask = 0;
        must(rdma_init_qp_attr(id, &attr, &mask) == 0, "rdma_init_qp_attr");
        must(ibv_modify_qp(host.qp.get(), &attr, mask) == 0, "ibv_modify_qp");
    }
}

}  // namespace

CmSide::CmSide() : channel(rdma_create_event_channel()) {
    must(channel != nullptr, "rdma_create_event_channel");
}

CmSide::~CmSide() {
    while (!ids_.empty()) destroy(ids_.back());
    rdma_destroy_event_channel(channel);
}

rdma_cm_id* CmSide::make_id() {
    rdma_cm_id* id = nullptr;
    must(rdma_create_id(channel, &id, this, RDMA_PS_TCP) == 0, "rdma_create_id");
    return ids_.emplace_back(id);
}

void CmSide::destroy(rdma_cm_id* id) {
    std::erase(ids_, id);
    EXPECT_EQ(rdma_destroy_id(id), 0);
}

sockaddr_in CmSide::listen(const Host& host) {
    sockaddr_in address = ip_of(host);
    rdma_cm_id* id = make_id();
    must(rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)) == 0, "rdma_bind_addr");
    must(rdma_listen(id, 8) == 0, "rdma_listen");
    address.sin_port = rdma_get_src_port(id);
    return address;
}

rdma_cm_id* CmSide::resolve(sockaddr_in target) {
    rdma_cm_id* id = make_id();
    must(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&target), 2000) == 0,
         "rdma_resolve_addr");
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    must(rdma_resolve_route(id, 2000) == 0, "rdma_resolve_route");
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

CmEvent CmSide::next() {
    rdma_cm_event* event = nullptr;
    must(is_readable(channel->fd, 10s) && rdma_get_cm_event(channel, &event) == 0, "no event came");
    const auto* data = static_cast<const uint8_t*>(event->param.conn.private_data);
    CmEvent copy{event->event, event->status, event->id,
                 Bytes(data, data + event->param.conn.private_data_len)};
    if (copy.type == RDMA_CM_EVENT_CONNECT_REQUEST) ids_.push_back(copy.id);
    rdma_ack_cm_event(event);
    return copy;
}

CmEvent CmSide::expect(rdma_cm_event_type type) {
    CmEvent event = next();
    if (event.type == type) return event;
    throw std::runtime_error(std::string(rdma_event_str(event.type)) + " came, not " +
                             rdma_event_str(type));
}

// A real iWARP device's GID holds a MAC address, so there the environment gives the IP address.
sockaddr_in ip_of(const Host& host) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    const ibv_gid gid = host.address().gid;
    std::memcpy(&address.sin_addr, gid.raw + 12, sizeof address.sin_addr);
    if (gid.raw[10] != 0xff) {
        const char* text = std::getenv("VERBS_TEST_ADDRESS");  // NOLINT(concurrency-mt-unsafe)
        must(text != nullptr && inet_pton(AF_INET, text, &address.sin_addr) == 1,
             "set VERBS_TEST_ADDRESS to the device's IPv4 address");
    }
    return address;
}

bool is_iwarp(const Host& host) {
    return host.context->device->transport_type == IBV_TRANSPORT_IWARP;
}

rdma_conn_param parameters(const ibv_qp& qp, const Bytes& data) {
    return {data.data(), static_cast<uint8_t>(data.size()), 1, 1, 0, 7, 7, 0, qp.qp_num};
}

CmPair::CmPair() : active(client.resolve(server.listen(b))) {
    const Bytes question = pattern(20, 1);
    rdma_conn_param request = parameters(*a.qp, question);
    must(rdma_connect(active, &request) == 0, "rdma_connect");
    const CmEvent asked = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    passive = asked.id;
    request_data = asked.data;
    start_qp(passive, b);
    const Bytes answer = pattern(30, 2);
    rdma_conn_param reply = parameters(*b.qp, answer);
    must(rdma_accept(passive, &reply) == 0, "rdma_accept");
    if (is_iwarp(a)) {
        reply_data = client.expect(RDMA_CM_EVENT_ESTABLISHED).data;
    } else {
        reply_data = client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE).data;
        start_qp(active, a);
        must(rdma_establish(active) == 0, "rdma_establish");
    }
    server.expect(RDMA_CM_EVENT_ESTABLISHED);
}

}  // namespace verbs_test
