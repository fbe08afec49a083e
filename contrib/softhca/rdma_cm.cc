// The functions of librdmacm.
#include "contrib/softhca/cm_id.h"

namespace softhca {
namespace {

template <class Body>
int with_id(rdma_cm_id* id, Body body) {
    return zero_or_minus_one([&] {
        const std::lock_guard guard(CmId::of(id).owner().mutex);
        body(CmId::of(id));
    });
}

// Throws unless some device has a connection manager.
std::shared_ptr<Fabric> fabric_with_cm() {
    Process& state = process();
    const std::lock_guard guard(state.mutex);
    require(std::ranges::any_of(state.current_devices(),
                                [](Device* device) { return device->profile.cm.present; }) ||
                std::ranges::any_of(state.contexts,
                                    [](Context* open) { return open->profile().cm.present; }),
            ENODEV);
    return state.current_fabric();
}

int unsupported() {
    errno = EOPNOTSUPP;
    return -1;
}

}  // namespace
}  // namespace softhca

using namespace softhca;

extern "C" {

rdma_event_channel* rdma_create_event_channel() {
    return object_or_null([]() -> rdma_event_channel* { return new CmChannel(fabric_with_cm()); });
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    delete static_cast<CmChannel*>(channel);
}

ibv_context** rdma_get_devices(int* num_devices) {
    if (num_devices != nullptr) *num_devices = 0;
    return object_or_null([&] {
        const std::vector<Context*> contexts = cm_contexts(fabric_with_cm());
        auto* list = new ibv_context* [contexts.size() + 1] {};
        std::ranges::transform(contexts, list, [](Context* context) {
            const std::lock_guard guard(context->mutex);
            context->usage.lent = true;
            return context->handle();
        });
        if (num_devices != nullptr) *num_devices = static_cast<int>(contexts.size());
        return list;
    });
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space ps) {
    if (channel == nullptr || ps != RDMA_PS_TCP) return unsupported();
    return zero_or_minus_one([&] {
        auto& owner = *static_cast<CmChannel*>(channel);
        const std::lock_guard guard(owner.mutex);
        *id = new CmId(owner, context);
    });
}

int rdma_destroy_id(rdma_cm_id* id) {
    const int result = with_id(id, [](CmId& ours) { ours.close(); });
    CmId::of(id).unacknowledged.wait("rdma_destroy_id");
    delete &CmId::of(id);
    return result;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
    return with_id(id, [&](CmId& ours) { ours.bind(*addr); });
}

int rdma_listen(rdma_cm_id* id, int /*backlog*/) {
    return with_id(id, [](CmId& ours) { ours.listen(); });
}

// The port lies at the same place in the addresses of both families.
__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return id->route.addr.dst_sin.sin_port; }

int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int timeout_ms) {
    return with_id(id, [&](CmId& ours) {
        require(dst_addr != nullptr);
        ours.resolve_address(src_addr, *dst_addr, std::chrono::milliseconds(timeout_ms));
    });
}

int rdma_resolve_route(rdma_cm_id* id, int timeout_ms) {
    return with_id(id, [&](CmId& ours) {
        require(timeout_ms > 0);
        ours.resolve_route();
    });
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, size_t optlen) {
    return with_id(id, [&](CmId& ours) {
        require(level == RDMA_OPTION_ID && optname <= RDMA_OPTION_ID_ACK_TIMEOUT, ENOSYS);
        const bool is_byte = optname == RDMA_OPTION_ID_TOS || optname == RDMA_OPTION_ID_ACK_TIMEOUT;
        require(optlen == (is_byte ? sizeof(uint8_t) : sizeof(int)));
        if (optname == RDMA_OPTION_ID_TOS) ours.tos = *static_cast<uint8_t*>(optval);
        if (optname == RDMA_OPTION_ID_ACK_TIMEOUT)
            ours.ack_timeout = *static_cast<uint8_t*>(optval);
    });
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
    return with_id(id, [&](CmId& ours) { *qp_attr_mask = ours.qp_attributes(*qp_attr); });
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    if (pd == nullptr) return unsupported();
    return with_id(id, [&](CmId& ours) {
        require(id->qp == nullptr && pd->context == id->verbs);
        id->qp = ibv_create_qp(pd, qp_init_attr);
        require(id->qp != nullptr, errno);
        id->pd = pd;
        if (const int error = zero_or_errno([&] { ours.move_qp(IBV_QPS_INIT); }); error != 0) {
            ibv_destroy_qp(std::exchange(id->qp, nullptr));
            throw Failure(error);
        }
    });
}

void rdma_destroy_qp(rdma_cm_id* id) {
    ibv_qp* qp = nullptr;
    with_id(id, [&](CmId& ours) { qp = std::exchange(ours.qp, nullptr); });
    if (qp != nullptr) ibv_destroy_qp(qp);
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return with_id(id, [&](CmId& ours) { ours.connect(conn_param); });
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return with_id(id, [&](CmId& ours) { ours.accept(conn_param); });
}

int rdma_establish(rdma_cm_id* id) {
    return with_id(id, [](CmId& ours) { ours.establish(); });
}

int rdma_reject(rdma_cm_id* id, const void* private_data, uint8_t private_data_len) {
    return with_id(id, [&](CmId& ours) { ours.reject(private_data, private_data_len); });
}

int rdma_disconnect(rdma_cm_id* id) {
    return with_id(id, [](CmId& ours) { ours.disconnect(); });
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
    return zero_or_minus_one([&] { *event = static_cast<CmChannel*>(channel)->next_event(); });
}

int rdma_ack_cm_event(rdma_cm_event* event) {
    const std::unique_ptr<CmEvent> ours(static_cast<CmEvent*>(event));
    ours->pending->acknowledge(1);
    return 0;
}

int rdma_set_local_ece(rdma_cm_id* id, ibv_ece* ece) {
    return with_id(id, [&](CmId& ours) {
        require(id->qp == nullptr && ece->vendor_id != 0 && ece->comp_mask == 0);
        ours.local_ece = *ece;
    });
}

int rdma_get_remote_ece(rdma_cm_id* id, ibv_ece* ece) {
    return with_id(id, [&](const CmId& ours) {
        require(id->qp == nullptr);
        *ece = ours.remote_ece();
    });
}

// Left out, these would reach the real library, which would take our objects for its own.
// NOLINTBEGIN(readability-named-parameter)
int rdma_create_ep(rdma_cm_id**, rdma_addrinfo*, ibv_pd*, ibv_qp_init_attr*) {
    return unsupported();
}
int rdma_create_qp_ex(rdma_cm_id*, ibv_qp_init_attr_ex*) { return unsupported(); }
int rdma_create_srq(rdma_cm_id*, ibv_pd*, ibv_srq_init_attr*) { return unsupported(); }
int rdma_create_srq_ex(rdma_cm_id*, ibv_srq_init_attr_ex*) { return unsupported(); }
int rdma_get_request(rdma_cm_id*, rdma_cm_id**) { return unsupported(); }
int rdma_join_multicast(rdma_cm_id*, sockaddr*, void*) { return unsupported(); }
int rdma_join_multicast_ex(rdma_cm_id*, rdma_cm_join_mc_attr_ex*, void*) { return unsupported(); }
int rdma_leave_multicast(rdma_cm_id*, sockaddr*) { return unsupported(); }
int rdma_migrate_id(rdma_cm_id*, rdma_event_channel*) { return unsupported(); }
int rdma_notify(rdma_cm_id*, ibv_event_type) { return unsupported(); }
int rdma_reject_ece(rdma_cm_id*, const void*, uint8_t) { return unsupported(); }
// NOLINTEND(readability-named-parameter)

}  // extern "C"
