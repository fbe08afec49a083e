// What openib_top shows of windows: the locks that this process holds and wants.
#include "btl_openib/window/dispatcher.h"

namespace openib::window {

using status::kRow;

status::Entries Targets::status() {
    static_assert(static_cast<int>(LockState::kGranted) == 3);
    const auto all = *each(kRow<Targets> / &Targets::all_);
    return {table(
        "targets", all.unless_zero(&Target::lock),
        {number("target", kRow<Target> / &Target::rank),
         label("lock", kRow<Target> / &Target::lock, {"none", "deferred", "wanted", "held"})})};
}

status::Entries Window::status() {
    return status::Entries{number("id", kRow<Window> / &Window::setup_ / &Setup::id)} +
           entries_of(kRow<Window> / &Window::targets_);
}

status::Entries Dispatcher::status() {
    return {table("windows", *each(kRow<Dispatcher> / &Dispatcher::windows_))};
}

}  // namespace openib::window
