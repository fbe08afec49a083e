#include "btl_openib/api/engine.h"

#include <fmt/format.h>

#include "btl_openib/api/progress_thread.h"
#include "btl_openib/base/error.h"
#include "btl_openib/fabric/backend_choice.h"

namespace openib {
namespace {

constexpr size_t kMostWatchedInAJob = 8;
constexpr Duration kLookForAnswersEvery = std::chrono::microseconds(200);

}  // namespace

Engine::Engine(const Config& config, Fabric fabric, Host host)
    : process_(config, std::move(fabric), std::move(host)),
      worker_(process_, process_.name, process_.card.secret, process_.host.counters,
              [this] { manager_->handle_events(Clock::now()); }),
      manager_(std::make_unique<PeerManager>(worker_)) {
    for (const Port& port : process_.fabric.ports) shown_ports_.push_back(&port);
    process_.host.directory.publish_card(encode_card(process_.card));
    try {
        process_.control.start();
        progress_thread_ = std::make_unique<ProgressThread>(worker_, *manager_);
    } catch (const std::exception&) {
        shut_down();
        throw;
    }
}

Engine::~Engine() { close(); }

void Engine::close() {
    if (!progress_thread_) return;
    progress_thread_.reset();
    shut_down();
}

// The control plane's last tasks still use the peers and their links.
void Engine::shut_down() {
    {
        const std::lock_guard hold(worker_.lock());
        manager_->start_closing();
        worker_.stop_datagrams();
    }
    process_.control.post([this] { manager_->stop_connecting(); });
    process_.control.stop();
    process_.control.run_pending();  // if its threads never started
    const bool messages_are_lost = worker_.destroy_links();
    process_.control.run_pending();
    if (messages_are_lost && process_.host.on_messages_lost) process_.host.on_messages_lost();
}

Peer& Engine::reach(ProcessName process) {
    std::unique_lock hold(worker_.lock());
    PeerTable::retain(manager_->peers().named(process));
    Peer& peer = worker_.peer(process);
    hold.unlock();
    try {
        if (!peer.is_self) check_reachable(peer);
    } catch (const std::exception&) {
        release(peer);
        throw;
    }
    return peer;
}

void Engine::check_reachable(const Peer& peer) {
    std::unique_lock hold(worker_.lock());
    PeerRecord& record = manager_->peers().named(peer.name);
    if (!record.contact().has_card()) {
        hold.unlock();
        const auto bytes = process_.host.directory.fetch_card(peer.name);
        if (!bytes)
            throw Error(
                fmt::format("rank {} has published no address. Check that openib is installed and "
                            "selected on its host",
                            peer.name.rank));
        Card card = decode_card(*bytes);
        hold.lock();
        manager_->learn_card(record, std::move(card));
    }
    manager_->check_reachable(record);
}

void Engine::retain(Peer& peer) {
    const std::lock_guard hold(worker_.lock());
    PeerTable::retain(manager_->peers().named(peer.name));
}

void Engine::release(Peer& peer) {
    const std::lock_guard hold(worker_.lock());
    manager_->peers().release(manager_->peers().named(peer.name), Clock::now());
}

void Engine::pin(Peer& peer, bool pinned) {
    const std::lock_guard hold(worker_.lock());
    manager_->peers().pin(manager_->peers().named(peer.name), pinned);
}

// A launcher ends its whole job when one process dies, so heartbeats to a few stand for all. Our
// ranks share them out, which also finds a dead host before that launcher has.
void Engine::depend_on(std::span<const ProcessName> members) {
    const uint32_t number = members.front().job;
    Heartbeats& heartbeats = manager_->heartbeats();
    std::unique_lock hold(worker_.lock());
    Heartbeats::Job& job = heartbeats.job(number);
    const auto watch = [&](ProcessName member) {
        if (!job.ranks_tried.insert(member.rank).second) return;
        hold.unlock();
        try {
            reach(member);
            hold.lock();
            heartbeats.start(manager_->peers().named(member), Clock::now());
        } catch (const Error& error) {  // another transport has it
            process_.trace(error.what());
            hold.lock();
        }
    };
    const auto await_answers = [&] {
        while (heartbeats.awaits_first_answers(number, Clock::now()))
            worker_.lock().without([] { std::this_thread::sleep_for(kLookForAnswersEvery); });
    };
    if (job.dependents++ == 0) {
        const size_t own_size = std::max(process_.host.directory.job_size(), 1U);
        const size_t share = (members.size() + own_size - 1) / own_size;
        const size_t count = std::min(share, kMostWatchedInAJob);
        for (size_t index = 0; index < count; ++index)
            watch(members[(process_.name.rank * share + index * share / count) % members.size()]);
    }
    await_answers();
    // Under fault tolerance at either end, each death counts by itself.
    if (!job.outlives_ranks && process_.config.wait_for_stopped) return;
    for (const ProcessName member : members) watch(member);
    await_answers();
}

void Engine::part_from(uint32_t job) {
    const std::lock_guard hold(worker_.lock());
    if (--manager_->heartbeats().job(job).dependents != 0) return;
    const Time now = Clock::now();
    for (PeerRecord* peer : manager_->heartbeats().stop(job, now))
        manager_->peers().release(*peer, now);
}

// What was sent after its goodbye waits for its next session, which can answer.
Presence Engine::presence_of(Peer& peer) {
    const std::lock_guard hold(worker_.lock());
    const PeerRecord& record = manager_->peers().named(peer.name);
    if (!record.heard_goodbye()) return Presence::kPresent;
    if (!record.has_ended()) return Presence::kLeaving;
    if (record.channel.has_messages()) return Presence::kPresent;
    return worker_.has_waiting_messages() ? Presence::kLeaving : Presence::kLeft;
}

bool Engine::prefers_rdma(Peer& peer) {
    const std::lock_guard hold(worker_.lock());
    if (Worker::is_linked(peer)) [[likely]]
        return true;
    const PeerRecord& record = manager_->peers().named(peer.name);
    return record.open() && !manager_->routes().aim_datagrams(record, Clock::now());
}

bool Engine::reads_large_messages(Peer& peer) {
    if (prefers_rdma(peer)) return process_.config.read_large_messages;
    const std::lock_guard hold(worker_.lock());
    worker_.earn_link(peer);
    return false;
}

DeviceSet Engine::adapters_for(const Peer& peer) {
    if (std::has_single_bit(process_.registrar.in_use())) return kAllDevices;
    const std::lock_guard hold(worker_.lock());
    return manager_->routes().adapters_for(manager_->peers().named(peer.name), Clock::now());
}

std::optional<Engine::Loop> Engine::loop_through(uint8_t device) {
    const std::lock_guard hold(worker_.lock());
    for (const Port& port : process_.fabric.ports) {
        if (port.device->index == device && port.active && !port.card.addresses.empty() &&
            !port.pkey_indices.empty())
            return Loop{port.device, loopback_route(port, process_.config.queue_pair)};
    }
    return std::nullopt;
}

// Some change outside the data lock.
Counters Engine::counters() {
    const std::lock_guard hold(worker_.lock());
    Counters copy;
    for (const CounterField& field : kCounterFields)
        copy.*field.member =
            std::atomic_ref(process_.host.counters.*field.member).load(std::memory_order_relaxed);
    return copy;
}

status::Entries Engine::status() const {
    return status::Entries{number("max_rails", status::place_of(process_.config.max_rails)),
                           table("ports", *each(status::place_of(shown_ports_)))} +
           entries_of(status::place_of(worker_));
}

}  // namespace openib
