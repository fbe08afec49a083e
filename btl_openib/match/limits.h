#pragma once

#include <cstddef>

namespace openib::match {

struct Limits {
    size_t unexpected_bytes = size_t{256} << 20;
    size_t job_size = 1;
    size_t first_extent = size_t{1} << 20;
    size_t largest_extent = size_t{64} << 20;
    size_t pull_window = size_t{512} << 10;
    // Called, under the lock, whenever a small send has to wait because the budget is used up.
    void (*on_exhausted)() = nullptr;
};

}  // namespace openib::match
