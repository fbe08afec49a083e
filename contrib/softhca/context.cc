#include "contrib/softhca/context.h"

#include <fmt/core.h>
#include <sys/prctl.h>

#include "contrib/softhca/queue_pair.h"

namespace softhca {
namespace {

// The clock never wakes sooner than this, or quick retries would take a processor from the job.
constexpr Duration kShortestSleep = 100us;
// A peer can fail one of our queue pairs without telling us, so waiting ones are looked at often.
constexpr Duration kLongestWait = 10ms;

}  // namespace

PortChange link_change(softhca_link link) {
    return [link](Port& port) -> std::optional<ibv_event_type> {
        const bool was_active = port.attr.state == IBV_PORT_ACTIVE;
        const bool active = link == SOFTHCA_LINK_UP || link == SOFTHCA_LINK_SILENT;
        port.attr.state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
        port.silent = link == SOFTHCA_LINK_SILENT;
        if (active == was_active || link == SOFTHCA_LINK_DOWN_QUIET) return std::nullopt;
        return active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    };
}

void Unacknowledged::wait(std::string_view verb) const {
    for (int waited_ms = 0; count_ != 0; ++waited_ms) {
        if (waited_ms == 2000) {
            warn(
                fmt::format("{} is waiting for {} events to be acknowledged", verb, count_.load()));
        }
        std::this_thread::sleep_for(1ms);
    }
}

Context::Context(Device& device, std::shared_ptr<Fabric> fabric)
    : verbs_context{},
      profile_(device.profile),
      fabric_(std::move(fabric)),
      node_(fabric_->join(bell_, profile_.adapter)),
      heap_(*fabric_, node_),
      events_(heap_.make<AsyncMailbox>(bell_)),
      device_counters_(process().device_counters[profile_.name]),
      salt_((process().rank << 40U) + (process().contexts_opened++ << 24U)),
      random_(salt_) {
    // Yama lets only ancestors reach a process's memory. Without Yama this fails, harmlessly.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    void* regions = fabric_->take_chunks(node_, kMaxRegions * sizeof(Region) / Fabric::kChunkBytes);
    static_assert(kMaxRegions * sizeof(Region) % Fabric::kChunkBytes == 0);
    for (int port = 1; has_port(port); ++port) {
        port_counters_.push_back(&process().port_counters[{profile_.name, port}]);
    }
    usage.key_serial = unique_number();

    sz = sizeof(verbs_context);
    context.device = &device;
    context.cmd_fd = -1;
    context.async_fd = bell_.fd();
    context.num_comp_vectors = profile_.comp_vectors;
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(performance-no-int-to-ptr)
    add_query_verbs(*this);
    add_cq_verbs(*this);
    add_qp_verbs(*this);

    const std::lock_guard fence(node_.inbound);
    node_.guid = limits().node_guid;
    node_.in_order = profile_.in_order;
    node_.has_promised_order = false;
    node_.atomics_work = profile_.atomics == Feature::kWorks;
    node_.events = events_.get();
    node_.regions = static_cast<Region*>(regions);
    std::ranges::copy(profile_.ports, node_.ports.begin());
    count(Counter::kLiveContexts);
    // Not on first need, which is often in MPI_Finalize: eztrace crashes on a thread that starts
    // then.
    clock_ = quiet_thread([this] { run_clock(); });
}

Context::~Context() {
    {
        const std::lock_guard guard(mutex);
        closing_ = true;
    }
    alarm_.notify_one();
    clock_.join();
    {
        const std::lock_guard fence(node_.inbound);
        node_.ports = {};
    }
    events_.reset();
    fabric_->leave(node_);
    process().faults.forget(handle());
    count(Counter::kLiveContexts, -1);
}

Random* Context::hostile() {
    const uint64_t seed = process().hostile_seed.load(std::memory_order_relaxed);
    if (std::exchange(hostile_seed_, seed) != seed) random_ = Random(seed + salt_);
    return seed == 0 ? nullptr : &random_;
}

std::optional<Fault> Context::strike(FaultKind first, FaultKind last, unsigned port,
                                     Operation operation) {
    Faults& faults = process().faults;
    if (!faults.any()) return std::nullopt;
    std::optional<Fault> fault =
        faults.strike(first, last, {handle(), profile_.name, port, operation});
    if (fault && port != 0) count(counters(port), Counter::kFaults);
    if (fault && port == 0) count(Counter::kFaults);
    return fault;
}

void Context::check_usable(std::optional<FaultKind> kind) {
    require(!dead_, EIO);
    if (!kind) return;
    if (const auto fault = strike(*kind, *kind, 0, Operation::kAny)) throw Failure(fault->error);
}

void Context::at(Time time, std::function<void()> work) {
    timers_.emplace(time, std::move(work));
    wake_by(time);
}

void Context::revisit(QueuePair& qp, Time time) {
    waiting_qps_.insert(qp.qp_num);
    wake_by(std::min(time, Clock::now() + kLongestWait));
}

void Context::forget(QueuePair& qp) {
    waiting_qps_.erase(qp.qp_num);
    qps.erase(qp.qp_num);
}

// A port serves all its contexts in the order of posting. But an adapter would interleave their
// packets, so none waits longer than it would with an even share of the rate.
Time Context::arrival(unsigned port, uint64_t bytes) {
    const Port& link = node_.port(port);
    if (link.bytes_per_second == 0 && link.latency == 0ns) return {};
    Time& free = link_free_[port - 1];
    free = std::max(free, Clock::now());
    if (link.bytes_per_second != 0) {
        SharedAdapter& adapter = *node_.adapter;
        const Duration cost(bytes * std::nano::den / link.bytes_per_second);
        free = std::min(book(adapter.port_busy_until[port - 1], cost),
                        free + cost * adapter.contexts.load());
    }
    return free + link.latency;
}

void Context::wake_by(Time time) {
    if (time < next_due_.load()) next_due_ = time;
    if (time + kShortestSleep < clock_wakes_) {
        clock_wakes_ = time;
        alarm_.notify_one();
    }
}

void Context::run_clock() {
    std::unique_lock guard(mutex);
    while (!closing_) {
        clock_wakes_ = Time::min();
        run_due_work();
        clock_wakes_ = std::max(next_due_.load(), Clock::now() + kShortestSleep);
        if (clock_wakes_ == kNever) {
            alarm_.wait(guard);
        } else {
            alarm_.wait_until(guard, Time(clock_wakes_));
        }
    }
}

void Context::run_due_work() {
    const Time now = Clock::now();
    if (now < next_due_.load()) return;
    while (!timers_.empty() && timers_.begin()->first <= now) {
        timers_.extract(timers_.begin()).mapped()();
    }
    next_due_ = timers_.empty() ? kNever : timers_.begin()->first;
    for (const uint32_t number : std::exchange(waiting_qps_, {})) qps.at(number)->sends().run();
}

void Context::run_due_work_if_free() {
    if (Clock::now() < next_due_.load()) return;
    if (const std::unique_lock guard(mutex, std::try_to_lock); guard) run_due_work();
}

void Context::change_port(unsigned port, const PortChange& change) {
    const std::lock_guard fence(node_.inbound);
    if (dead_) return;
    if (const std::optional<ibv_event_type> event = change(node_.port(port))) {
        events_->post({.element = {.port_num = static_cast<int>(port)}, .event_type = *event});
    }
}

int Context::fail_connected_qps() {
    int failed = 0;
    for (const auto& [number, qp] : qps) {
        const ibv_qp_state state = qp->shared().state;
        if (qp->qp_type != IBV_QPT_RC || (state != IBV_QPS_RTR && state != IBV_QPS_RTS)) continue;
        qp->fail(IBV_EVENT_QP_FATAL);
        qp->sends().run();
        ++failed;
    }
    return failed;
}

void Context::kill() {
    if (dead_) return;
    for (int port = 1; has_port(port); ++port) {
        change_port(port, link_change(SOFTHCA_LINK_DOWN_QUIET));
    }
    dead_ = true;
    events_->post({.element = {}, .event_type = IBV_EVENT_DEVICE_FATAL});
    for (const auto& [number, qp] : qps) {
        qp->fail(std::nullopt);
        revisit(*qp, Clock::now());
    }
}

}  // namespace softhca
