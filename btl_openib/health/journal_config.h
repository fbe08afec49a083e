#pragma once

#include <chrono>
#include <string>

namespace openib::health {

struct JournalConfig {
    std::string file;  // JSON Lines; %h is the host, and %u the user's id
    bool syslog = false;
    std::chrono::milliseconds interval{60'000};
};

}  // namespace openib::health
