// Text for people.
#pragma once

#include <fmt/format.h>

#include <string>

#include "btl_openib/base/text.h"
#include "contrib/tools/top/json.h"

namespace openib::top {

// A name from a process or a driver, with nothing that a terminal would obey.
inline std::string shown(const Json& object, const char* key) {
    return printable(string(object, key));
}

inline std::string counted(int64_t count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// At most five characters: 999, 1.2k, 34.5M, 678G.
inline std::string brief(double value, double base = 1000) {
    if (value < 999.5) return fmt::format("{:.0f}", value);
    const char* prefix = "kMGTPEZ";
    for (value /= base; value >= 999.5 && prefix[1] != '\0'; ++prefix) value /= base;
    return fmt::format("{:.{}f}{}", value, value < 99.95 ? 1 : 0, *prefix);
}

}  // namespace openib::top
