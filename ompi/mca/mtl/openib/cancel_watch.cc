#include "ompi/mca/mtl/openib/cancel_watch.h"

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

// Each look goes through all waiting sends.
constexpr Duration kBetweenLooksAtCancels = std::chrono::milliseconds(20);

std::atomic<Time> next_look_at_cancels{kNever};
bool cancel_watch_registered = false;

int look_at_cancels() noexcept {
    const Time due = next_look_at_cancels.load(std::memory_order_relaxed);
    Mtl& mtl = the_mtl();
    // Whoever has the turn may hold the message that ends such a send.
    if (due == kNever || Clock::now() < due || !mtl.turn_to_poll.try_take()) return 0;
    {
        const auto guard = mtl.protocol.guard();
        next_look_at_cancels = kNever;
        if (mtl.protocol.settle_cancels()) start_cancel_watch();
    }
    mtl.turn_to_poll.give_up();
    mtl.complete_finished();
    return 0;
}

}  // namespace

void start_cancel_watch() {
    next_look_at_cancels = Clock::now() + kBetweenLooksAtCancels;
    if (!std::exchange(cancel_watch_registered, true)) opal_progress_register_lp(look_at_cancels);
}

void stop_cancel_watch() {
    if (std::exchange(cancel_watch_registered, false)) opal_progress_unregister(look_at_cancels);
    next_look_at_cancels = kNever;
}

}  // namespace openib::mtl
