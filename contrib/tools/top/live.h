#pragma once

#include <chrono>
#include <functional>

#include "contrib/tools/top/json.h"

namespace openib::top {

// Fills the terminal with a new report at each interval, until the user leaves.
void show_live(const std::function<Json()>& take_report, std::chrono::milliseconds interval);

}  // namespace openib::top
