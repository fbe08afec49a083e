#include "btl_openib/verbs/device.h"

#include <fcntl.h>

#include <algorithm>

#include "btl_openib/verbs/provider_locks.h"
#include "btl_openib/verbs/soft_iwarp.h"

namespace openib {
namespace {

constexpr uint32_t kProbeDepth = 4;

uint32_t count(int advertised) { return static_cast<uint32_t>(std::max(advertised, 0)); }
uint8_t small_count(int advertised) { return static_cast<uint8_t>(std::clamp(advertised, 0, 255)); }

// Adapters stop at sizes such as 48, 96, 101 and 220, which halving would miss by far. A refusal
// costs little: providers check the size before they enter the kernel.
uint32_t next_smaller_inline(uint32_t size) {
    return size > 1024 ? size / 2 : (size - 1) / 16 * 16;
}

// The inline size granted, or nothing (with errno set) if the queue pair is refused.
std::optional<uint32_t> try_queue_pair(ibv_pd* domain, ibv_cq* cq, ibv_qp_type type, uint32_t depth,
                                       uint32_t inline_size) {
    ibv_qp_init_attr request{};
    request.send_cq = request.recv_cq = cq;
    request.qp_type = type;
    request.cap = {.max_send_wr = depth,
                   .max_recv_wr = 1,
                   .max_send_sge = 1,
                   .max_recv_sge = 1,
                   .max_inline_data = inline_size};
    if (!QpHandle(ibv_create_qp(domain, &request))) return std::nullopt;
    return std::min(request.cap.max_inline_data, inline_size);
}

void probe_connections(Device& device, ibv_cq* cq, uint32_t inline_size, uint32_t wanted_depth) {
    DeviceLimits& limits = device.limits;
    const auto accepts = [&](uint32_t depth) {
        const auto granted =
            try_queue_pair(device.domain.get(), cq, IBV_QPT_RC, depth, inline_size);
        if (granted) limits.max_inline = *granted;
        return granted.has_value();
    };
    wanted_depth = std::min(wanted_depth, limits.max_qp_depth);
    if (accepts(wanted_depth)) return;

    const uint32_t least_depth = std::min(kProbeDepth, wanted_depth);
    while (!accepts(least_depth)) {
        if (inline_size == 0)
            throw std::system_error(errno, std::generic_category(), "creating an RC queue pair");
        inline_size = next_smaller_inline(inline_size);
    }
    // The advertised depth counts the smallest requests; inline data makes each take more room.
    uint32_t depth = wanted_depth;
    while (depth > least_depth && !accepts(depth)) depth = std::max(depth / 2, least_depth);
    if (depth < wanted_depth) limits.max_qp_depth = depth;
}

// An address takes some of the room that a connection has for inline data.
void probe_datagrams(Device& device, ibv_cq* cq) {
    DeviceLimits& limits = device.limits;
    for (uint32_t size = std::min(limits.max_inline, kDatagramInline);;
         size = next_smaller_inline(size)) {
        const auto granted = try_queue_pair(device.domain.get(), cq, IBV_QPT_UD, 1, size);
        limits.datagrams = granted.has_value();
        limits.max_datagram_inline = granted.value_or(0);
        if (granted || size == 0 || errno == EOPNOTSUPP) return;
    }
}

uint32_t probe_shared_receives(const Device& device) {
    const uint32_t depth = count(device.attributes.max_srq_wr);
    if (device.attributes.max_srq <= 0 || depth == 0) return 0;
    ibv_srq_init_attr request{};
    request.attr.max_wr = std::min(kProbeDepth, depth);
    request.attr.max_sge = 1;
    return SrqHandle(ibv_create_srq(device.domain.get(), &request)) ? depth : 0;
}

ibv_context* open_with_locks(ibv_device* device) {
    const ProviderLocks locks;
    return ibv_open_device(device);
}

}  // namespace

Device::Device(ibv_device* device)
    : name(ibv_get_device_name(device)),
      context(created(open_with_locks(device), "ibv_open_device")),
      iwarp(device->transport_type == IBV_TRANSPORT_IWARP) {
    succeeded(ibv_query_device(context.get(), &attributes), "ibv_query_device");
    const int flags = fcntl(context->async_fd, F_GETFL);
    succeeded(fcntl(context->async_fd, F_SETFL, flags | O_NONBLOCK), "fcntl on the event queue");
    if (is_soft_iwarp()) swallow_sigpipe_in_posts(*context);
}

bool Device::may_place_out_of_order() const {
    constexpr uint32_t kConnectX5 = 0x1017;
    const uint32_t part = attributes.vendor_part_id;
    const bool is_older = part < kConnectX5 || (part >= 0x5000 && part < 0x7000);
    return (attributes.vendor_id == 0x02c9 || attributes.vendor_id == 0x15b3) && !is_older;
}

void Device::probe(uint32_t wanted_depth) {
    domain.reset(created(ibv_alloc_pd(context.get()), "ibv_alloc_pd"));
    limits.max_qp_depth = count(attributes.max_qp_wr);
    limits.max_cq_depth = count(attributes.max_cqe);
    limits.max_reads_as_initiator = small_count(attributes.max_qp_init_rd_atom);
    limits.max_reads_as_target = small_count(attributes.max_qp_rd_atom);
    limits.atomics = attributes.atomic_cap != IBV_ATOMIC_NONE;

    const int cq_depth = static_cast<int>(std::min(kProbeDepth, limits.max_cq_depth));
    const CqHandle cq(
        created(ibv_create_cq(context.get(), cq_depth, nullptr, nullptr, 0), "ibv_create_cq"));
    probe_connections(*this, cq.get(), wanted_inline, wanted_depth);
    limits.max_srq_depth = probe_shared_receives(*this);
    if (!iwarp) probe_datagrams(*this, cq.get());
}

}  // namespace openib
