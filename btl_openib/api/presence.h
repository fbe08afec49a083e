#pragma once

#include <cstdint>

namespace openib {

enum class Presence : uint8_t {
    kPresent,
    kLeaving,  // it has finalized, but a message of its may yet be delivered
    kLeft,
};

}  // namespace openib
