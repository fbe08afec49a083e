#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace openib {

// The ways to post and poll, from the slowest.
enum class Backend : uint8_t {
    kClassic,   // ibv_post_send and ibv_poll_cq
    kExtended,  // the ibv_wr calls and ibv_start_poll, in a thread domain if there are any
    kDirect,    // mlx5's queues, written and read by us
};

inline const char* name_of(Backend backend) {
    return std::array{"classic", "extended", "direct"}.at(static_cast<size_t>(backend));
}

}  // namespace openib
