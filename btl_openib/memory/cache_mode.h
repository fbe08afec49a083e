// What the registration cache may keep in this process, and why not more.
#pragma once

#include <cstdint>
#include <string>

namespace openib {

struct CacheMode {
    enum Kind : uint8_t { kUserfaultfd, kHooks, kOwnMemory, kOff };

    // The best that this process is allowed. kHooks has yet to be tried.
    static CacheMode choose(bool cache_is_on, bool hooks_are_allowed);

    const char* name() const;
    // "NAME: what is kept", and what would allow a better mode.
    std::string describe() const;

    Kind kind = kUserfaultfd;
    std::string obstacle{};  // to a better one
};

}  // namespace openib
