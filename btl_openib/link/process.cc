#include "btl_openib/link/process.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/host_name.h"

namespace openib {
namespace {

Circumstances circumstances_of(const Config& config, const Fabric& fabric,
                               const Directory& directory) {
    Circumstances given{
        .pinnable = pinnable_bytes(),
        .devices = fabric.devices.size(),
        .ports = fabric.ports.size(),
        .job_size = directory.job_size(),
        .local_size = std::max(directory.local_size(), 1U),
        .max_queue_pairs = UINT32_MAX,
        .max_regions = UINT32_MAX,
        .datagrams =
            config.carriers.datagram_priority != 0 && fabric.ports.front().device->limits.datagrams,
        .shared_receives = fabric.receives.shared,
        .receives = fabric.receives,
    };
    // Some drivers report no limit.
    const auto lower = [](uint32_t& limit, int reported) {
        if (reported > 0) limit = std::min(limit, static_cast<uint32_t>(reported));
    };
    for (const auto& device : fabric.devices) {
        lower(given.max_queue_pairs, device->attributes.max_qp);
        lower(given.max_regions, device->attributes.max_mr);
        given.max_inline = std::max(given.max_inline, device->limits.max_inline);
        given.shared_receives = given.shared_receives && !device->iwarp &&
                                device->limits.max_srq_depth >= kLeastReceives;
    }
    for (const Port& port : fabric.ports)
        given.mtu_bytes = std::max(given.mtu_bytes, mtu_bytes(port.card.mtu));
    return given;
}

// The adapter that is likely to carry the traffic: InfiniBand before Ethernet, then the fastest.
std::optional<uint8_t> choose_atomic_device(const Fabric& fabric) {
    const Port& best = *std::ranges::max_element(fabric.ports, {}, [](const Port& port) {
        return std::tuple(port.device->limits.atomics,
                          port.card.link_layer == LinkLayer::kInfiniBand, port.card.megabits);
    });
    if (!best.device->limits.atomics) return std::nullopt;
    return best.device->index;
}

// The engine adds the ports, once their carriers are open.
Card card_without_ports(const Config& config, const Fabric& fabric, const MemoryBudget& budget) {
    Card card;
    card.host = own_host_name();
    card.secret = random_word() | 1;  // 0 stands for one that is not known
    card.datagram_priority = config.carriers.datagram_priority;
    card.rdmacm_priority = config.carriers.rdmacm_priority;
    card.name_service_priority = config.carriers.name_service_priority;
    card.datagram_mtu = std::bit_width(budget.datagram_size / mtu_bytes(IBV_MTU_256));
    card.atomic_device = choose_atomic_device(fabric);
    return card;
}

}  // namespace

Process::Process(Config settings, Fabric opened, Host embedder)
    : config(std::move(settings)),
      timeouts(config),
      host(std::move(embedder)),
      name(host.directory.self()),
      local_size(std::max(host.directory.local_size(), 1U)),
      fabric(std::move(opened)),
      budget(plan_memory(config, circumstances_of(config, fabric, host.directory))),
      card(card_without_ports(config, fabric, budget)),
      registrar(card.atomic_device, config.relaxed_ordering, host.counters),
      cache(registrar, host.memory_events, budget.cache, host.counters),
      control(host.log, host.is_finalizing) {
    for (const auto& device : fabric.devices) registrar.include(*device);
    // From here on the ports never move.
    std::ranges::move(std::exchange(fabric.dormant_ports, {}), std::back_inserter(fabric.ports));
}

}  // namespace openib
