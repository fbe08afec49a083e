#pragma once

#include <unistd.h>

#include <array>
#include <climits>
#include <string>

#include "btl_openib/base/text.h"

namespace openib {

// As printable() gives it.
inline std::string own_host_name() {
    std::array<char, HOST_NAME_MAX + 1> name{};
    gethostname(name.data(), name.size() - 1);
    return printable(name.data());
}

}  // namespace openib
