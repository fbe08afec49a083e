#include "tests/sim/adapter.h"

#include <cstring>

#include "tests/sim/queue_pair.h"

namespace openib::sim {
namespace {

// A port's costs beside those of its profile.
constexpr Duration kLeastLatency = 1us;
constexpr Duration kLeastRequestTime = 10ns;
constexpr uint64_t kPacketOverhead = 64;

constexpr Duration kKernelCall = 1us;
constexpr Duration kArpInterval = 100ms;
constexpr uint32_t kRemoteKeyBit = 1U << 30;

std::optional<Network>& the_network() {
    static auto& only = *new std::optional<Network>(std::in_place);
    return only;
}

}  // namespace

Network& network() { return *the_network(); }

void Network::reset() { the_network().emplace(); }

std::pair<Adapter*, unsigned> Network::route(const softhca::Port& from,
                                             const ibv_ah_attr& address) const {
    for (const auto& adapter : adapters) {
        for (unsigned number = 1; number <= adapter->profile.ports.size(); ++number) {
            if (softhca::reaches(from, address, adapter->port(number)))
                return {adapter.get(), number};
        }
    }
    return {};
}

Adapter::Adapter(softhca::DeviceProfile described) : ibv_device{}, profile(std::move(described)) {
    profile.name.copy(name, sizeof name - 1);
    std::strcpy(ibdev_path, "/nonexistent");
    node_type = is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA;
    transport_type = is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
}

void Adapter::count(Counter counter, int64_t amount) {
    counts[static_cast<size_t>(counter)] += amount;
    network().counts[static_cast<size_t>(counter)] += amount;
}

Time Adapter::transmit(unsigned number, uint64_t bytes) {
    const softhca::Port& link = port(number);
    const uint64_t packets = 1 + bytes / softhca::mtu_bytes(link.attr.active_mtu);
    const Duration on_the_wire(link.bytes_per_second == 0
                                   ? 0
                                   : (bytes + packets * kPacketOverhead) * std::nano::den /
                                         link.bytes_per_second);
    Time& free_at = port_free_at_[number - 1];
    free_at = std::max(free_at, now()) + std::max(on_the_wire, kLeastRequestTime);
    return free_at + std::max(link.latency, kLeastLatency);
}

void Adapter::await_firmware(Duration cost) {
    firmware_free_at_ = std::max(firmware_free_at_, now()) + std::max(cost, kKernelCall);
    sleep_until(firmware_free_at_);
}

void Adapter::await_command() {
    count(Counter::kCommands);
    await_firmware(profile.command_time);
}

bool Adapter::await_neighbour(const ibv_ah_attr& address) const {
    const softhca::Port& own = port(address.port_num);
    if (own.transport != softhca::Transport::kRoce || own.arp_timeout == 0s) return true;
    for (const Time deadline = now() + own.arp_timeout; !network().route(own, address).first;
         sleep_for(kArpInterval)) {
        if (now() >= deadline) return false;
    }
    return true;
}

void Adapter::change_port(unsigned number, const PortChange& change) {
    if (is_dead_) return;
    const auto event = change(profile.ports.at(number - 1));
    if (!event) return;
    for (Context* context : contexts)
        context->events.push({{.port_num = static_cast<int>(number)}, *event});
}

void Adapter::set_link(unsigned number, softhca_link link) {
    change_port(number, [link](softhca::Port& changed) -> std::optional<ibv_event_type> {
        const bool was_active = changed.attr.state == IBV_PORT_ACTIVE;
        const bool active = link == SOFTHCA_LINK_UP || link == SOFTHCA_LINK_SILENT;
        changed.attr.state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
        changed.silent = link == SOFTHCA_LINK_SILENT;
        if (active == was_active || link == SOFTHCA_LINK_DOWN_QUIET) return std::nullopt;
        return active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    });
}

void Adapter::kill() {
    if (std::exchange(is_dead_, true)) return;
    for (softhca::Port& dead : profile.ports) dead.attr.state = IBV_PORT_DOWN;
    for (Context* context : contexts) context->events.push({{}, IBV_EVENT_DEVICE_FATAL});
    for (QueuePair* queue_pair : network().queue_pairs) {
        if (queue_pair && &queue_pair->adapter() == this) queue_pair->enter_error();
    }
}

Context::Context(Adapter& opened)
    : ibv_context{}, adapter(opened.shared_from_this()), process(this_process()) {
    device = &opened;
    cmd_fd = -1;
    async_fd = events.fd();
    num_comp_vectors = opened.profile.comp_vectors;
    adapter->contexts.push_back(this);
    adapter->count(Counter::kLiveContexts);
}

Context::~Context() {
    const NoPreemption for_the_faults_mutex;
    network().faults.forget(this);
    std::erase(adapter->contexts, this);
    adapter->count(Counter::kLiveContexts, -1);
}

std::optional<softhca::Fault> Context::strike(FaultKind first, FaultKind last, unsigned port,
                                              Operation operation) {
    if (!network().faults.any()) return std::nullopt;
    const NoPreemption for_the_faults_mutex;
    auto fault =
        network().faults.strike(first, last, {this, adapter->profile.name, port, operation});
    if (!fault) return fault;
    adapter->count(Counter::kFaults);
    ++network().strikes.at(static_cast<size_t>(fault->kind));
    return fault;
}

void Context::check_usable(FaultKind kind) {
    softhca::require(!adapter->is_dead(), EIO);
    if (const auto fault = strike(kind, kind)) throw softhca::Failure(fault->error);
}

void Context::await_fault(FaultKind kind) {
    if (const auto fault = strike(kind, kind)) sleep_for(fault->duration);
}

MemoryRegion& Context::add_region(ibv_pd* domain, void* address, size_t size, unsigned access) {
    if (free_regions_.empty()) {
        free_regions_.push_back(regions_.size());
        regions_.emplace_back();
    }
    const uint32_t index = free_regions_.back();
    free_regions_.pop_back();
    const uint32_t key = (index + 1) << 8 | ++key_serial_;
    regions_[index].reset(
        new MemoryRegion{{this, domain, address, size, index, key, key | kRemoteKeyBit}, access});
    adapter->count(Counter::kRegistrations);
    adapter->count(Counter::kLiveMrs);
    return *regions_[index];
}

void Context::remove_region(const MemoryRegion& region) {
    adapter->count(Counter::kLiveMrs, -1);
    free_regions_.push_back(region.handle);
    regions_[free_regions_.back()].reset();
}

std::byte* Context::translate(const ibv_sge& range, bool is_remote, unsigned access) const {
    const uint32_t index = ((range.lkey & ~kRemoteKeyBit) >> 8) - 1;
    const MemoryRegion* region = index < regions_.size() ? regions_[index].get() : nullptr;
    if (!region || range.lkey != (is_remote ? region->rkey : region->lkey) ||
        (region->access & access) != access)
        return nullptr;
    const uint64_t offset = range.addr - reinterpret_cast<uintptr_t>(region->addr);
    if (offset > region->length || range.length > region->length - offset) return nullptr;
    return static_cast<std::byte*>(region->addr) + offset;
}

}  // namespace openib::sim
