#include "btl_openib/api/progress_thread.h"

namespace openib {
namespace {

constexpr Duration kShortestTick = std::chrono::milliseconds(1);
constexpr unsigned kMostQuietRounds = 8;
constexpr unsigned kPeersPerHold = 32;

}  // namespace

// A delayed acknowledgement waits for a tick, and must not be taken for a lost one.
ProgressThread::ProgressThread(Worker& worker, PeerManager& manager)
    : worker_(worker),
      manager_(manager),
      process_(worker.domain().process),
      work_(worker.domain().work),
      background_(worker),
      longest_tick_(process_.card.datagram_mtu != 0 ? process_.timeouts.retransmit / 3
                                                    : 16 * kShortestTick) {
    poller_.watch(work_.bell().fd(), [this] {
        work_.bell().silence();
        tick_ = {};
    });
    thread_ = start_thread("openib", process_.host.log, [this] { run(); });
}

ProgressThread::~ProgressThread() {
    {
        const std::lock_guard hold(worker_.lock());
        manager_.start_closing();
        worker_.start_closing();
        work_.wake();
    }
    thread_.join();
}

void ProgressThread::run() {
    for (Time next{};; poller_.wait_until(next)) {
        // An application that is polling would see each event sooner than we do.
        if (disarmed_ && (!was_attended_ || Clock::now() >= armed_at_ + kShortestTick))
            arm(Clock::now());
        const std::lock_guard hold(worker_.lock());
        work_.on_woken();
        watch_new_adapters();
        was_attended_ = worker_.tend();
        serve_peers(Clock::now());
        const bool works_again = background_.hand_over_work();

        const Time now = Clock::now();
        const auto [due, wants_room] = manager_.serve_all(now);
        if (has_closed(now)) return;
        if (works_again) tick_ = kShortestTick;
        if (works_again || wants_room || !work_.empty() || !worker_.is_flushed() ||
            worker_.pools_ran_short())
            quiet_rounds_ = 0;
        // Ticking on spares a busy sender the system call that wakes us. After a lone message it
        // would only disturb the application.
        const bool asleep = quiet_rounds_ >= std::clamp(busy_rounds_ / 2, 1U, kMostQuietRounds);
        work_.set_asleep(asleep);
        next = std::min({due, asleep ? kNever : now + tick_, close_by_,
                         disarmed_ ? armed_at_ + kShortestTick : kNever});
    }
}

void ProgressThread::arm(Time now) {
    disarmed_ = false;
    armed_at_ = now;
    for (Adapter* adapter : adapters_) {
        if (!adapter->dead) adapter->arm();
    }
}

void ProgressThread::watch_new_adapters() {
    for (const auto& open : worker_.adapters()) {
        if (!open || std::ranges::count(adapters_, open.get()) != 0) continue;
        poller_.watch(open->event_fd(), [this, adapter = adapters_.emplace_back(open.get())] {
            adapter->acknowledge_events();
            disarmed_ = true;
        });
    }
}

void ProgressThread::count_round(Time now) {
    quiet_rounds_ = work_.empty() ? quiet_rounds_ + 1 : 0;
    if (quiet_rounds_ != 0) return;
    const bool follows_on = now - std::exchange(busy_at_, now) < 2 * longest_tick_;
    busy_rounds_ = follows_on ? std::min(busy_rounds_ + 1, 2 * kMostQuietRounds) : 1;
}

void ProgressThread::serve_peers(Time now) {
    manager_.handle_events(now);
    count_round(now);
    tick_ = manager_.peers().closing() ? kShortestTick
                                       : std::clamp(2 * tick_, kShortestTick, longest_tick_);
    unsigned served = 0;
    for (WorkItem* peer : manager_.take_due(now)) {
        if (++served % kPeersPerHold == 0) {
            worker_.lock().unlock_and_give_way();
            worker_.lock().lock();
            now = Clock::now();
            worker_.absorb();  // or a timer would count our own delay
        }
        // Work that moves only through us deserves a quick next look.
        if (manager_.serve(*peer, now, now + tick_) && !was_attended_) tick_ = kShortestTick;
    }
}

bool ProgressThread::has_closed(Time now) {
    if (!manager_.peers().closing()) return false;
    const Duration patience = process_.config.close_timeout;
    close_by_ = std::min(close_by_, now + patience);
    if (now >= close_by_) {
        if (!manager_.peers().some_open_peer_lacks_last_messages()) return true;
        close_by_ = now + std::max(patience, process_.timeouts.watch);
    }
    return manager_.has_closed() && work_.empty() && worker_.is_flushed();
}

}  // namespace openib
