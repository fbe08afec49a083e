#include "ompi/mca/mtl/openib/budget_watch.h"

#include <malloc.h>

#include <atomic>
#include <utility>

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

// After a smaller overdraft, giving the heap's free pages back would cost more than it is worth.
constexpr int64_t kOverdraftWorthTrimming = int64_t{16} << 20;

// Written under the matching lock.
bool watch_registered = false;
std::atomic<bool> watching{false};
int64_t greatest_overdraft = 0;

// Gives whether a large overdraft has ended.
bool note_polling(Mtl& mtl) {
    const auto guard = mtl.protocol.guard();
    if (const unsigned allowed = mtl.protocol.on_polling(Clock::now()))
        mtl.engine.count(&Counters::budget_overdrafts, allowed);
    watching.store(mtl.protocol.has_debtors(), std::memory_order_relaxed);
    const int64_t overdrawn = mtl.protocol.overdrawn();
    greatest_overdraft = std::max(greatest_overdraft, overdrawn);
    return overdrawn == 0 && std::exchange(greatest_overdraft, 0) >= kOverdraftWorthTrimming;
}

int look_at_budget() noexcept {
    if (!watching.load(std::memory_order_relaxed)) return 0;
    Mtl& mtl = the_mtl();
    if (note_polling(mtl)) malloc_trim(0);
    // Another thread may have matched a message while it was being buffered.
    mtl.complete_finished();
    return 0;
}

}  // namespace

void start_budget_watch() {
    watching.store(true, std::memory_order_relaxed);
    if (!std::exchange(watch_registered, true)) opal_progress_register_lp(look_at_budget);
}

void stop_budget_watch() {
    if (std::exchange(watch_registered, false)) opal_progress_unregister(look_at_budget);
    watching = false;
    greatest_overdraft = 0;
}

}  // namespace openib::mtl
