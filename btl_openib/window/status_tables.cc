#include "btl_openib/window/status_tables.h"

#include "btl_openib/window/dispatcher.h"

namespace openib::window {

status::Entries StatusTables::of(const Dispatcher& dispatcher) {
    const auto& window = status::kRow<Window>;
    const auto& target = status::kRow<Target>;
    const auto targets = *each(window / &Window::targets_ / &Targets::all_);
    static_assert(static_cast<int>(LockState::kGranted) == 3);
    return {table(
        "windows", *each(status::place_of(dispatcher.windows_)),
        {number("id", window / &Window::setup_ / &Setup::id),
         table("targets", targets.unless_zero(&Target::lock),
               {number("target", target / &Target::rank),
                label("lock", target / &Target::lock, {"none", "deferred", "wanted", "held"})})})};
}

}  // namespace openib::window
