#pragma once

#include <cstddef>
#include <cstdint>

#include "btl_openib/memory/extents.h"

namespace openib::match {

struct Limits {
    size_t unexpected_bytes = size_t{256} << 20;
    size_t job_size = 1;
    Extents extents{};
    size_t pull_window = size_t{512} << 10;
    // From this size on, a rendezvous goes on while the application is outside MPI.
    size_t background_bytes = SIZE_MAX;
    // Called, under the lock, when a small send has to wait. Protocol::on_polling must follow
    // from then on.
    void (*on_exhausted)() = nullptr;
};

}  // namespace openib::match
