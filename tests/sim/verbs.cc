// libibverbs, as far as the engine's classic back end calls it. The header's extended verbs find
// no provider here, and give EOPNOTSUPP.
#include <unistd.h>

#include "tests/sim/queue_pair.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace openib::sim {
namespace {

using softhca::object_or_null;
using softhca::zero_or_errno;

Adapter& adapter_of(ibv_context* context) { return *Context::of(context).adapter; }

ibv_context_ops data_path() {
    ibv_context_ops verbs{};
    verbs.poll_cq = [](ibv_cq* cq, int room, ibv_wc* completions) {
        allow_preemption();
        return CompletionQueue::of(cq).poll(room, completions);
    };
    verbs.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
        if (solicited_only && !adapter_of(cq->context).profile.solicited_arming) return EOPNOTSUPP;
        allow_preemption();
        CompletionQueue::of(cq).arm(solicited_only);
        return 0;
    };
    verbs.post_send = [](ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
        allow_preemption();
        return QueuePair::of(qp).post_sends(request, refused);
    };
    verbs.post_recv = [](ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** refused) {
        return QueuePair::of(qp).post_receives(request, refused);
    };
    verbs.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** refused) {
        return static_cast<SharedReceiveQueue*>(srq)->receives.post(request, refused);
    };
    return verbs;
}

int nothing_to_read() {
    errno = EAGAIN;
    return -1;
}

}  // namespace

extern "C" {

ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

ibv_device** ibv_get_device_list(int* count) {
    const auto& adapters = network().adapters;
    auto** list = new ibv_device* [adapters.size() + 1] {};
    std::ranges::transform(adapters, list, [](const auto& adapter) { return adapter.get(); });
    if (count) *count = static_cast<int>(adapters.size());
    return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
    auto* context = new Context(*static_cast<Adapter*>(device));
    context->ops = data_path();
    return context;
}

int ibv_close_device(ibv_context* context) {
    delete &Context::of(context);
    return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
    *attributes = adapter_of(context).profile.attr;
    return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* attributes) {
    *reinterpret_cast<ibv_port_attr*>(attributes) = adapter_of(context).port(port).attr;
    return 0;
}

int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* pkey) {
    *pkey = htobe16(adapter_of(context).port(port).pkey(index));
    return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
                      uint32_t /*flags*/, size_t /*entry_size*/) {
    const softhca::Gid* gid = adapter_of(context).port(port).gid(index);
    if (!gid) return ENODATA;
    *entry = {gid->value, index, port, gid->type, gid->ifindex};
    return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
    const auto next = Context::of(context).events.pop();
    if (next) *event = *next;
    return next ? 0 : nothing_to_read();
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }

int ibv_dealloc_pd(ibv_pd* domain) {
    delete domain;
    return 0;
}

// The caller pins the pages, and the firmware then makes the key.
ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t size, uint64_t /*iova*/,
                         unsigned access) {
    Context& context = Context::of(domain->context);
    const softhca::DeviceProfile& device = context.adapter->profile;
    sleep_for(static_cast<int64_t>(size / 4096 + 1) * device.register_page_time);
    context.adapter->await_firmware(device.register_time);
    context.await_fault(FaultKind::kSlowRegister);
    return object_or_null([&] {
        context.check_usable(FaultKind::kFailRegister);
        return &context.add_region(domain, address, size, access);
    });
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t size, int access) {
    return ibv_reg_mr_iova2(domain, address, size, reinterpret_cast<uintptr_t>(address), access);
}

int ibv_dereg_mr(ibv_mr* region) {
    Context& context = Context::of(region->context);
    context.adapter->await_firmware(context.adapter->profile.register_time);
    context.remove_region(*static_cast<MemoryRegion*>(region));
    return 0;
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
    auto* channel = new CompletionChannel{{context, 0, 0}, {}};
    channel->fd = channel->events.fd();
    return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
    delete static_cast<CompletionChannel*>(channel);
    return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user_context) {
    const auto next = static_cast<CompletionChannel*>(channel)->events.pop();
    if (!next) return nothing_to_read();
    *cq = *next;
    *user_context = (*next)->cq_context;
    return 0;
}

void ibv_ack_cq_events(ibv_cq* /*cq*/, unsigned /*count*/) {}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* user_context, ibv_comp_channel* channel,
                      int /*vector*/) {
    return object_or_null([&] {
        Context::of(context).check_usable(FaultKind::kFailCreateCq);
        softhca::require(size <= adapter_of(context).profile.attr.max_cqe);
        return new CompletionQueue(Context::of(context), size, user_context, channel);
    });
}

int ibv_destroy_cq(ibv_cq* cq) {
    delete &CompletionQueue::of(cq);
    return 0;
}

ibv_srq* ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* creation) {
    return object_or_null([&] {
        Adapter& adapter = adapter_of(domain->context);
        Context::of(domain->context).check_usable(FaultKind::kFailCreateSrq);
        softhca::require(adapter.profile.srq == softhca::Feature::kWorks, EOPNOTSUPP);
        auto* srq = new SharedReceiveQueue{{}, ReceiveQueue(creation->attr.max_wr)};
        srq->context = domain->context;
        srq->pd = domain;
        adapter.count(Counter::kLiveSrqs);
        return srq;
    });
}

int ibv_destroy_srq(ibv_srq* srq) {
    adapter_of(srq->context).count(Counter::kLiveSrqs, -1);
    delete static_cast<SharedReceiveQueue*>(srq);
    return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* creation) {
    adapter_of(domain->context).await_command();
    return object_or_null([&] { return new QueuePair(domain, *creation); });
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int fields) {
    Adapter& adapter = adapter_of(qp->context);
    if ((fields & IBV_QP_AV) && !adapter.await_neighbour(attributes->ah_attr)) return ETIMEDOUT;
    adapter.await_command();
    return zero_or_errno([&] { QueuePair::of(qp).modify(*attributes, fields); });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attributes, int /*fields*/,
                 ibv_qp_init_attr* /*creation*/) {
    *attributes = QueuePair::of(qp).attributes();
    attributes->qp_state = qp->state;
    return 0;
}

int ibv_query_qp_data_in_order(ibv_qp* qp, ibv_wr_opcode /*opcode*/, uint32_t /*flags*/) {
    return adapter_of(qp->context).profile.in_order;
}

int ibv_query_ece(ibv_qp* /*qp*/, ibv_ece* /*ece*/) { return EOPNOTSUPP; }

int ibv_destroy_qp(ibv_qp* qp) {
    Context::of(qp->context).await_fault(FaultKind::kSlowDestroyQp);
    adapter_of(qp->context).await_command();
    delete &QueuePair::of(qp);
    return 0;
}

// On InfiniBand the provider makes it without the kernel.
ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* address) {
    Context& context = Context::of(domain->context);
    Adapter& adapter = *context.adapter;
    adapter.count(Counter::kAddressHandles);
    context.await_fault(FaultKind::kSlowCreateAh);
    const bool is_known = adapter.await_neighbour(*address);
    if (adapter.profile.transport == softhca::Transport::kRoce)
        adapter.await_firmware(adapter.profile.command_time);
    return object_or_null([&] {
        softhca::require(is_known, ETIMEDOUT);
        context.check_usable(FaultKind::kFailCreateAh);
        softhca::require(adapter.port(address->port_num).accepts_address(*address));
        softhca::require(
            adapter.counts[static_cast<size_t>(Counter::kLiveAhs)] < adapter.profile.adapter_ahs,
            ENOMEM);
        adapter.count(Counter::kLiveAhs);
        return new AddressHandle{{&context, domain, 0}, std::make_shared<ibv_ah_attr>(*address)};
    });
}

int ibv_destroy_ah(ibv_ah* handle) {
    adapter_of(handle->context).count(Counter::kLiveAhs, -1);
    delete static_cast<AddressHandle*>(handle);
    return 0;
}

}  // extern "C"

}  // namespace openib::sim
