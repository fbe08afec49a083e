// A large buffer is registered in extents, so that one moves while the next is being registered.
#pragma once

#include <algorithm>
#include <cstddef>

namespace openib {

// They double in size, so the first is soon on its way and there are few.
struct Extents {
    // The size of the one that follows the first `done` bytes of `total`.
    size_t after(size_t done, size_t total) const {
        const size_t size = std::clamp(done, first, largest);
        return total - done < size + size / 2 ? total - done : size;
    }

    size_t first = size_t{1} << 20;
    size_t largest = size_t{64} << 20;
};

}  // namespace openib
