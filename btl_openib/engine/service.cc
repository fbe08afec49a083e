#include "btl_openib/engine/service.h"

#include <fmt/format.h>
#include <sys/epoll.h>

#include <csignal>

#include "btl_openib/base/pace.h"
#include "btl_openib/engine/adapter_events.h"

namespace openib {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestTick = 1ms;
constexpr Duration kLongestTick = 16ms;
// Staying awake for a while spares a busy sender the system call that wakes us.
constexpr unsigned kQuietRoundsBeforeDozing = 8;

// The application's signals are for its own threads.
template <class Body>
std::thread start_without_signals(Body body) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const auto restore = [](const sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
    const std::unique_ptr<const sigset_t, decltype(restore)> restorer(&before);
    return std::thread(body);
}

}  // namespace

Service::Service(Core& core, Inbound& inbound)
    : core_(core),
      inbound_(inbound),
      supervisor_(core, inbound),
      epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      watch_interval_(watch_interval(core.config)) {
    listen(core.agenda.bell().fd(), [this] {
        core_.agenda.answer_bell();
        tick_ = {};
    });
    for (DeviceQueues& queues : core.queues) {
        listen(queues.event_fd(), [this, &queues] { on_completion_event(queues); });
        listen(queues.device.context->async_fd,
               [this, &queues] { handle_adapter_events(core_, inbound_, queues); });
    }
    for (Connector::Source& source : core.connector.sources())
        listen(source.fd, std::move(source.on_readable));
    core.connector.start_listening({});
    thread_ = start_without_signals([this] { run(); });
}

Service::~Service() {
    {
        const std::lock_guard hold(core_.lock);
        core_.closing = true;
        for (auto& [key, peer] : core_.peers) {
            peer.sender.forget_waiting();
            core_.agenda.add(peer);
        }
        core_.agenda.wake();
    }
    thread_.join();
}

// Edge-triggered, because the descriptors of a dead adapter stay readable for good.
void Service::listen(int fd, std::function<void()> on_readable) {
    epoll_event event{EPOLLIN | EPOLLET, {.ptr = &handlers_.emplace_back(std::move(on_readable))}};
    succeeded(epoll_ctl(epoll_.fd(), EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

void Service::run() {
    pthread_setname_np(pthread_self(), "openib");
    for (std::optional<Time> next = started_; next;) {
        std::array<epoll_event, 32> events{};
        const auto sleep = std::chrono::ceil<std::chrono::milliseconds>(
            std::max(*next - Clock::now(), Duration{}));
        const int count =
            epoll_wait(epoll_.fd(), events.data(), events.size(), static_cast<int>(sleep.count()));
        try {
            std::unique_lock hold(core_.lock);
            core_.agenda.set_dozing(false);
            for (int index = 0; index < count; ++index)
                (*static_cast<std::function<void()>*>(events[index].data.ptr))();
            next = run_round(Clock::now());
            core_.run_background();
            const std::vector<Peer*> without_cards = supervisor_.take_card_requests();
            hold.unlock();
            core_.connector.flush();
            fetch_cards(without_cards);
        } catch (const std::exception& error) {
            core_.host.log.report("service",
                                  fmt::format("the service thread met an error: {}", error.what()));
            next = Clock::now() + watch_interval_;
        }
    }
}

std::optional<Time> Service::run_round(Time now) {
    if (rearm_at_ && now >= *rearm_at_) rearm();
    const bool watch_is_due = now - watched_at_ >= watch_interval_;
    if (watch_is_due || !core_.agenda.chores().empty()) {
        // Completions that the application reads itself need no copy.
        if (!std::exchange(core_.attended, false) || watch_is_due) inbound_.absorb();
        if (core_.pools.starved) core_.relieve_pools();
    }
    if (watch_is_due) {
        // Time for which this process was stopped is no fault of the peer's.
        supervisor_.watch(now,
                          std::min(now - std::exchange(watched_at_, now), 2 * watch_interval_));
        core_.cache.drop_released();
        core_.connector.start_listening(now - started_);
    }
    serve_agenda(now);
    if (has_closed(now)) return std::nullopt;

    Time next = watched_at_ + watch_interval_;
    const bool dozing = quiet_rounds_ >= kQuietRoundsBeforeDozing;
    core_.agenda.set_dozing(dozing);
    if (!dozing) next = std::min(next, now + tick_);
    return std::min(next, rearm_at_.value_or(next));
}

void Service::serve_agenda(Time now) {
    bool moved = false;
    for (Chore* chore : core_.agenda.take()) {
        auto& peer = static_cast<Peer&>(*chore);
        const uint32_t before = peer.done_when_served;
        supervisor_.serve(peer, now);
        moved = moved || peer.done_when_served != before;
        quiet_rounds_ = 0;
    }
    if (core_.agenda.chores().empty()) ++quiet_rounds_;
    // Work that moves only through us deserves a quick next look.
    const bool carrying = moved && !core_.agenda.chores().empty();
    tick_ = carrying || core_.closing ? kShortestTick
                                      : std::clamp(2 * tick_, kShortestTick, kLongestTick);
}

void Service::on_completion_event(DeviceQueues& queues) {
    queues.acknowledge_events();
    // An application that is polling would see each event sooner than we do.
    if (std::exchange(core_.attended, false)) {
        inbound_.absorb();
        if (!rearm_at_) rearm_at_ = Clock::now() + kShortestTick;
    } else {
        rearm();
    }
}

void Service::rearm() {
    rearm_at_.reset();
    for (DeviceQueues& queues : core_.queues) {
        if (!queues.dead) queues.arm();
    }
    inbound_.absorb();
}

bool Service::has_closed(Time now) {
    if (!core_.closing) return false;
    if (!close_by_) close_by_ = now + core_.config.close_timeout;
    if (now < *close_by_)
        return core_.agenda.chores().empty() &&
               std::ranges::none_of(core_.watched, &Peer::card_wanted);
    for (Peer* peer : core_.watched) {
        // Within a job, every rank has had what it needs before any starts to close.
        if (!peer->open() || peer->sender.idle() ||
            peer->name.job == core_.host.directory.self().job)
            continue;
        core_.lose(*peer,
                   "Its last messages were not acknowledged within btl_openib_close_timeout");
    }
    return true;
}

void Service::fetch_cards(const std::vector<Peer*>& peers) {
    for (Peer* peer : peers) {
        std::optional<Card> card;
        try {
            if (const auto bytes = core_.host.directory.fetch_card(peer->name))
                card = decode_card(*bytes);
        } catch (const std::exception& error) {
            core_.host.log.trace(error.what());
        }
        const std::lock_guard hold(core_.lock);
        supervisor_.on_card(*peer, std::move(card));
    }
}

}  // namespace openib
