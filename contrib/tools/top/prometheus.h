#pragma once

#include "contrib/tools/top/json.h"

namespace openib::top {

// The text exposition format.
std::string format_prometheus(const Json& report);

}  // namespace openib::top
