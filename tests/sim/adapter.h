// The simulated adapters. Profiles, faults and counters are softhca's, and so is the rule for
// which packets get from one port to another.
#pragma once

#include <map>
#include <memory>

#include "contrib/softhca/counters.h"
#include "contrib/softhca/faults.h"
#include "contrib/softhca/profile.h"
#include "contrib/softhca/softhca.h"
#include "tests/sim/files.h"

namespace openib::sim {

using softhca::Counter;
using softhca::FaultKind;
using softhca::Operation;

inline constexpr size_t kFaultKinds = static_cast<size_t>(FaultKind::kSlowDestroyQp) + 1;
using Counts = std::array<int64_t, softhca::kCounterNames.size()>;

class Context;
class QueuePair;

// One device of the profile. All the processes that open it share its ports and its firmware.
class Adapter : public ibv_device, public std::enable_shared_from_this<Adapter> {
public:
    explicit Adapter(softhca::DeviceProfile described);

    const softhca::Port& port(unsigned number) const { return profile.ports.at(number - 1); }
    bool is_iwarp() const { return profile.transport == softhca::Transport::kIwarp; }
    bool is_dead() const { return is_dead_; }
    void count(Counter counter, int64_t amount = 1);

    // Queues so many bytes behind all that the port has to send. Gives the time of their arrival.
    Time transmit(unsigned port, uint64_t bytes);
    // Sleeps until the firmware has done the commands ahead of this one, and then this one.
    void await_firmware(Duration cost);
    void await_command();
    // On RoCE, sleeps until ARP has found the address. False if it gave up.
    bool await_neighbour(const ibv_ah_attr& address) const;

    // `change` gives the event to raise, if any.
    using PortChange = std::function<std::optional<ibv_event_type>(softhca::Port&)>;
    void change_port(unsigned number, const PortChange& change);
    void set_link(unsigned number, softhca_link link);
    void kill();

    softhca::DeviceProfile profile;
    std::vector<Context*> contexts;
    Counts counts{};

private:
    bool is_dead_ = false;
    Time firmware_free_at_{};
    std::array<Time, softhca::kMaxPorts> port_free_at_{};
};

struct MemoryRegion : ibv_mr {
    unsigned access;
};

// An open device.
class Context : public ibv_context {
public:
    explicit Context(Adapter& opened);
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;
    ~Context();

    static Context& of(ibv_context* context) { return *static_cast<Context*>(context); }

    // The armed fault, of a kind from `first` to `last`, that strikes now.
    std::optional<softhca::Fault> strike(FaultKind first, FaultKind last, unsigned port = 0,
                                         Operation operation = Operation::kAny);
    // Throws softhca::Failure if the adapter is dead, or a fault of this kind strikes.
    void check_usable(FaultKind kind);
    // Sleeps for as long as a fault of this kind says, if one strikes.
    void await_fault(FaultKind kind);

    MemoryRegion& add_region(ibv_pd* domain, void* address, size_t size, unsigned access);
    void remove_region(const MemoryRegion& region);
    // Null unless the key, a local one or a remote one, allows that access to all of the range.
    std::byte* translate(const ibv_sge& range, bool is_remote, unsigned access) const;

    const std::shared_ptr<Adapter> adapter;
    Process& process;
    EventFile<ibv_async_event> events;

private:
    std::vector<std::unique_ptr<MemoryRegion>> regions_;  // by the upper bits of the key
    std::vector<uint32_t> free_regions_;
    uint8_t key_serial_ = 0;
};

struct Network {
    // With no adapter, no fault and no count.
    static void reset();

    // The adapter and the port that a packet with this address gets to, if any.
    std::pair<Adapter*, unsigned> route(const softhca::Port& from,
                                        const ibv_ah_attr& address) const;

    std::vector<std::shared_ptr<Adapter>> adapters;
    // By number. As on an adapter, a number is soon used again.
    std::vector<QueuePair*> queue_pairs{nullptr, nullptr};
    std::vector<uint32_t> free_numbers;
    softhca::Faults faults;
    bool is_hostile = false;
    // UD and shared queues give the newest receive, not the oldest, which leaves most buffers
    // untouched. That is the only way for thousands of ranks to fit in memory.
    bool saves_memory = false;

    Counts counts{};
    std::array<uint64_t, kFaultKinds> strikes{};
    uint64_t datagrams_without_receive = 0;
};

Network& network();

}  // namespace openib::sim
