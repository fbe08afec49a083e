// Verbs for address handles.
#include <netinet/ip.h>

#include <cstring>

#include "contrib/softhca/objects.h"
#include "contrib/softhca/waits.h"

namespace softhca {
namespace {

// The route back to where a datagram with this header came from.
ibv_global_route reverse_route(const Port& port, const ibv_grh& header) {
    const uint32_t first_word = be32toh(header.version_tclass_flow);
    ibv_global_route route{header.sgid, first_word & 0xfffffU, 0, 0xff,
                           static_cast<uint8_t>(first_word >> 20U)};
    ibv_gid ours = header.dgid;
    ibv_gid_type type =
        header.next_hdr == IPPROTO_UDP ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    if (port.transport == Transport::kInfiniBand) {
        type = IBV_GID_TYPE_IB;
    } else if (first_word >> 28U != 6) {
        iphdr ip{};
        std::memcpy(&ip, reinterpret_cast<const char*>(&header + 1) - sizeof ip, sizeof ip);
        route.dgid = gid_of_ipv4(ip.saddr);
        route.traffic_class = ip.tos;
        ours = gid_of_ipv4(ip.daddr);
        type = IBV_GID_TYPE_ROCE_V2;
    }
    const int index = port.index_of(ours, type);
    require(index >= 0, ENOENT);
    route.sgid_index = index;
    return route;
}

}  // namespace
}  // namespace softhca

using namespace softhca;

extern "C" {

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
    return object_or_null([&]() -> ibv_ah* {
        Context& owner = Context::of(pd->context);
        count(owner.device_counters(), Counter::kAddressHandles);
        await_fault(owner, FaultKind::kSlowCreateAh);
        await_neighbour(owner, *attr);
        const std::lock_guard guard(owner.mutex);
        owner.check_usable(FaultKind::kFailCreateAh);
        require(!owner.is_iwarp(), EOPNOTSUPP);
        require(owner.has_port(attr->port_num) &&
                owner.node().port(attr->port_num).accepts_address(*attr));
        require(owner.usage.address_handles < owner.limits().max_ah, ENOMEM);
        owner.fabric().add_address_handle(owner.node(), owner.profile().adapter_ahs);
        count(Counter::kLiveAhs);
        ++owner.usage.address_handles;
        ++ProtectionDomain::of(pd).users;
        return new AddressHandle{{pd->context, pd, 0}, *attr, std::make_shared<bool>()};
    });
}

int ibv_destroy_ah(ibv_ah* ah) {
    Context& owner = Context::of(ah->context);
    const std::lock_guard guard(owner.mutex);
    owner.fabric().remove_address_handle(owner.node());
    count(Counter::kLiveAhs, -1);
    --owner.usage.address_handles;
    --ProtectionDomain::of(ah->pd).users;
    const std::unique_ptr<AddressHandle> ours(static_cast<AddressHandle*>(ah));
    *ours->destroyed = true;
    return 0;
}

int ibv_init_ah_from_wc(ibv_context* context, uint8_t port_num, ibv_wc* wc, ibv_grh* grh,
                        ibv_ah_attr* ah_attr) {
    return zero_or_minus_one([&] {
        Context& owner = Context::of(context);
        require(owner.has_port(port_num));
        *ah_attr = {};
        ah_attr->dlid = wc->slid;
        ah_attr->sl = wc->sl;
        ah_attr->src_path_bits = wc->dlid_path_bits;
        ah_attr->port_num = port_num;
        if ((wc->wc_flags & IBV_WC_GRH) == 0) return;
        const std::lock_guard guard(owner.mutex);
        ah_attr->is_global = 1;
        ah_attr->grh = reverse_route(owner.node().port(port_num), *grh);
    });
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, uint8_t port_num) {
    ibv_ah_attr attr{};
    if (ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr) != 0) return nullptr;
    return ibv_create_ah(pd, &attr);
}

}  // extern "C"
