// An open device: its node on the fabric, and the clock that runs its late work.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <set>
#include <thread>

#include "contrib/softhca/heap.h"
#include "contrib/softhca/pinning.h"
#include "contrib/softhca/process.h"
#include "contrib/softhca/softhca.h"

namespace softhca {

class QueuePair;

// Returns the event that the change raises.
using PortChange = std::function<std::optional<ibv_event_type>(Port&)>;
PortChange link_change(softhca_link link);

// Destroying an object waits until the events that were read for it have been acknowledged.
class Unacknowledged {
public:
    void add() { ++count_; }
    void acknowledge(unsigned events) { count_ -= events; }
    void wait(std::string_view verb) const;

private:
    std::atomic<int64_t> count_ = 0;
};

// Unless a member says otherwise, its caller holds `mutex`.
class Context : private verbs_context {
public:
    // These two run under the process's mutex instead.
    Context(Device& device, std::shared_ptr<Fabric> fabric);
    ~Context();
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;

    static Context& of(ibv_context* handle) {
        return static_cast<Context&>(*verbs_get_ctx(handle));
    }
    ibv_context* handle() { return &context; }
    void disown() { bell_.close(); }

    // These need no lock.
    [[nodiscard]] const DeviceProfile& profile() const { return profile_; }
    [[nodiscard]] const ibv_device_attr& limits() const { return profile_.attr; }
    [[nodiscard]] bool has_port(unsigned port) const { return port - 1 < profile_.ports.size(); }
    [[nodiscard]] bool is_iwarp() const { return profile_.transport == Transport::kIwarp; }
    Fabric& fabric() { return *fabric_; }
    Node& node() { return node_; }
    [[nodiscard]] const Bell& bell() const { return bell_; }
    Counters& counters(unsigned port) { return *port_counters_[port - 1]; }
    Counters& device_counters() { return device_counters_; }
    std::optional<Fault> strike(FaultKind first, FaultKind last, unsigned port,
                                Operation operation);
    // Lets a polling thread do the late work, as it may get a processor before the clock does.
    void catch_up() {
        if (next_due_.load(std::memory_order_relaxed) != kNever) run_due_work_if_free();
    }

    Heap& heap() { return heap_; }
    PinAccount& pins() { return pins_; }
    // Null unless the hostile mode is on.
    Random* hostile();
    Random& random() { return random_; }
    // Throws if the device is dead, or if a fault of this kind strikes.
    void check_usable(std::optional<FaultKind> kind = std::nullopt);

    // Runs `work` under the mutex at that time, unless the context is closed first.
    void at(Time time, std::function<void()> work);
    // Makes sure that the queue pair's send queue is run again by then.
    void revisit(QueuePair& qp, Time time);
    void forget(QueuePair& qp);
    // When a message that is queued now has crossed a slowed link.
    Time arrival(unsigned port, uint64_t bytes);

    void change_port(unsigned port, const PortChange& change);
    int fail_connected_qps();
    void kill();

    std::mutex mutex;
    std::map<uint32_t, QueuePair*> qps;
    bool belongs_to_cm = false;  // under the process's mutex
    // What the device's limits and the table of regions have left.
    struct Usage {
        int domains = 0;
        int cqs = 0;
        int channels = 0;
        bool lent = false;  // by rdma_get_devices, for good
        int srqs = 0;
        int address_handles = 0;
        int regions = 0;
        uint32_t last_domain = 0;
        uint32_t key_serial = 0;
        std::vector<uint32_t> free_regions;
    } usage;

private:
    void wake_by(Time time);
    void run_clock();
    void run_due_work();
    void run_due_work_if_free();

    const DeviceProfile profile_;
    PinAccount pins_{profile_};
    std::shared_ptr<Fabric> fabric_;
    Bell bell_;
    Node& node_;
    Heap heap_;
    Heap::Owned<AsyncMailbox> events_;
    Counters& device_counters_;
    std::vector<Counters*> port_counters_;
    const uint64_t salt_;
    uint64_t hostile_seed_ = 0;
    Random random_;
    bool dead_ = false;

    std::array<Time, kMaxPorts> link_free_{};
    std::multimap<Time, std::function<void()>> timers_;
    std::set<uint32_t> waiting_qps_;
    std::atomic<Time> next_due_ = kNever;
    Time clock_wakes_ = kNever;
    std::condition_variable alarm_;
    bool closing_ = false;
    std::thread clock_;
};

// Fill in the verbs that the header's inline functions call through the context.
void add_query_verbs(verbs_context& verbs);
void add_cq_verbs(verbs_context& verbs);
void add_qp_verbs(verbs_context& verbs);

}  // namespace softhca
