// The report as lines of text.
#pragma once

#include <optional>
#include <vector>

#include "contrib/tools/top/json.h"

namespace openib::top {

enum class View : uint8_t { kOverview, kPeers, kWaits, kEvents, kEverything };

struct Line {
    enum Style : uint8_t { kPlain, kHeading, kAlarm };

    std::string text;
    Style style = kPlain;
};

// Traffic is shown per second since `earlier`; if that is null, since each rank started. The tables
// fit 80 columns, and sentences are wrapped to `width`.
std::vector<Line> draw(const Json& report, const Json& earlier, View view, size_t width);

}  // namespace openib::top
