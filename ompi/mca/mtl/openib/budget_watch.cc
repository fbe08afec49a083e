#include "ompi/mca/mtl/openib/budget_watch.h"

#include <fmt/format.h>

#include <chrono>

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

using WatchClock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPatience{5};
// A longer gap between two looks was spent outside MPI, and the next call may be the receive.
constexpr std::chrono::milliseconds kLongestGap{100};

// Under the matching lock.
struct {
    bool started = false;
    bool reported = false;
    uint64_t changes = 0;
    WatchClock::time_point last_look;
    WatchClock::duration unchanged_for{};
} budget_watch;

// The blocked send, once, when nothing has changed for kPatience inside MPI.
std::optional<match::RendezvousReceiver::Blocked> take_overdue() {
    const auto guard = the_mtl().protocol.guard();
    const auto blocked = the_mtl().protocol.oldest_blocked();
    if (!blocked || budget_watch.reported) return std::nullopt;
    const auto now = WatchClock::now();
    budget_watch.unchanged_for += std::min<WatchClock::duration>(
        now - std::exchange(budget_watch.last_look, now), kLongestGap);
    if (std::exchange(budget_watch.changes, blocked->changes) != blocked->changes) {
        budget_watch.unchanged_for = {};
    }
    budget_watch.reported = budget_watch.unchanged_for >= kPatience;
    return budget_watch.reported ? blocked : std::nullopt;
}

int look_at_budget() noexcept {
    const auto overdue = take_overdue();
    if (!overdue) return 0;
    the_mtl().log().report(
        "mtl-budget",
        fmt::format("rank {} has waited {} s to send {} bytes to rank {}, which has posted no "
                    "receive for them and has no room for more unexpected messages. If the job "
                    "does not go on, post the receives earlier or raise "
                    "mtl_openib_unexpected_limit (now {} bytes).",
                    overdue->sender.rank, kPatience.count(), overdue->size, OPAL_PROC_MY_NAME.vpid,
                    the_mtl().options.unexpected_limit));
    return 0;
}

}  // namespace

void start_budget_watch() {
    if (!std::exchange(budget_watch.started, true)) opal_progress_register_lp(look_at_budget);
}

void stop_budget_watch() {
    if (budget_watch.started) opal_progress_unregister(look_at_budget);
    budget_watch = {};
}

}  // namespace openib::mtl
