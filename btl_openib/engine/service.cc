#include "btl_openib/engine/service.h"

#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/supervisor.h"

namespace openib {
namespace {

constexpr Duration kShortestTick = std::chrono::milliseconds(1);
constexpr unsigned kMostQuietRounds = 8;
constexpr unsigned kPeersPerHold = 32;

}  // namespace

// A delayed acknowledgement waits for a tick, and must not be taken for a lost one.
Service::Service(Worker& worker)
    : worker_(worker),
      longest_tick_(worker.process.card.datagram_mtu != 0 ? worker.timeouts.retransmit / 3
                                                          : 16 * kShortestTick) {
    poller_.watch(worker.work.bell().fd(), [this] {
        worker_.work.bell().silence();
        tick_ = {};
    });
    thread_ = start_thread("openib", worker.process.host.log, [this] { run(); });
}

Service::~Service() {
    {
        const std::lock_guard hold(worker_.lock);
        worker_.closing = true;
        worker_.inbound.resume_all();
        for (auto& [key, peer] : worker_.peers.all()) {
            peer.sender.allow_soliciting();
            worker_.work.add(peer);
        }
        worker_.work.wake();
    }
    thread_.join();
}

void Service::run() {
    WorkList& work = worker_.work;
    for (Time next{};; poller_.wait_until(next)) {
        // An application that is polling would see each event sooner than we do.
        if (disarmed_ && (!was_attended_ || Clock::now() >= armed_at_ + kShortestTick))
            arm(Clock::now());
        const std::lock_guard hold(worker_.lock);
        work.on_woken();
        work.set_asleep(false);
        was_attended_ = std::exchange(worker_.attended, false);
        watch_new_adapters();
        worker_.inbound.absorb();
        worker_.datagrams.serve_waiting();
        if (worker_.pools.ran_short) worker_.relieve_pools();
        const bool stands_in_again = worker_.run_stand_in();
        serve_peers(Clock::now());
        worker_.run_background();

        const Time now = Clock::now();
        const bool settled = share_out_links(now) && worker_.datagrams.flushed();
        recall_credits(now);
        const Time others_due =
            std::min({worker_.rail_watch.serve(now), worker_.heartbeats.serve(now),
                      worker_.farewells.serve(now)});
        if (has_closed(now)) return;
        if (!settled || !work.empty() || worker_.pools.ran_short) quiet_rounds_ = 0;
        if (stands_in_again) {
            quiet_rounds_ = 0;
            tick_ = kShortestTick;
        }
        // Ticking on spares a busy sender the system call that wakes us. After a lone message it
        // would only disturb the application.
        const bool asleep = quiet_rounds_ >= std::clamp(busy_rounds_ / 2, 1U, kMostQuietRounds);
        work.set_asleep(asleep);
        next = std::min({work.next_deadline(), asleep ? kNever : now + tick_, close_by_, others_due,
                         disarmed_ ? armed_at_ + kShortestTick : kNever});
    }
}

void Service::arm(Time now) {
    disarmed_ = false;
    armed_at_ = now;
    for (Adapter* adapter : adapters_) {
        if (!adapter->dead) adapter->arm();
    }
}

void Service::watch_new_adapters() {
    while (adapters_.size() < worker_.open_adapters.size()) {
        Adapter* adapter = adapters_.emplace_back(worker_.open_adapters[adapters_.size()]);
        poller_.watch(adapter->event_fd(), [this, adapter] {
            adapter->acknowledge_events();
            disarmed_ = true;
        });
    }
}

void Service::count_round(Time now) {
    quiet_rounds_ = worker_.work.empty() ? quiet_rounds_ + 1 : 0;
    if (quiet_rounds_ != 0) return;
    const bool follows_on = now - std::exchange(busy_at_, now) < 2 * longest_tick_;
    busy_rounds_ = follows_on ? std::min(busy_rounds_ + 1, 2 * kMostQuietRounds) : 1;
}

void Service::serve_peers(Time now) {
    count_round(now);
    tick_ = worker_.closing ? kShortestTick : std::clamp(2 * tick_, kShortestTick, longest_tick_);
    unsigned served = 0;
    for (WorkItem* item : worker_.work.take(now)) {
        if (++served % kPeersPerHold == 0) {
            worker_.lock.unlock_and_give_way();
            worker_.lock.lock();
            now = Clock::now();
            worker_.inbound.absorb();  // or a timer would count our own delay
        }
        WorkList::unlist(*item);
        // Work that moves only through us deserves a quick next look.
        const bool moved = supervise(worker_, static_cast<Peer&>(*item), now, now + tick_);
        if (moved && !was_attended_) tick_ = kShortestTick;
    }
}

// False while some wait for a link.
bool Service::share_out_links(Time now) {
    worker_.slots.recover_cap(now);
    serve_slot_queue(worker_, now);
    return worker_.parking.make_room(now);
}

// When the shared receives have all been lent, each link keeps its fair share of them.
void Service::recall_credits(Time now) {
    if (now - recalled_at_ < worker_.timeouts.turnover) return;
    for (const Adapter* adapter : adapters_) {
        SharedReceives* shared = adapter->shared_receives();
        if (!shared || !shared->take_scarcity()) continue;
        recalled_at_ = now;
        const std::vector<Link*> links = adapter->links();
        for (Link* link : links)
            link->recall_credits(std::min<size_t>(
                kLeastReceives + shared->lendable() / links.size(), Credits::kLargestWindow));
    }
}

bool Service::has_closed(Time now) {
    if (!worker_.closing) return false;
    close_by_ = std::min(close_by_, now + worker_.config.close_timeout);
    if (now >= close_by_) {
        const auto is_awaited = [this](const auto& entry) {
            return entry.second.open() && lacks_last_messages(worker_, entry.second);
        };
        if (std::ranges::none_of(worker_.peers.all(), is_awaited)) return true;
        close_by_ = now + std::max<Duration>(worker_.config.close_timeout, worker_.timeouts.watch);
    }
    return worker_.peers.all_gone() && worker_.farewells.empty() && worker_.datagrams.flushed();
}

}  // namespace openib
