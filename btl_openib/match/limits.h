#pragma once

#include <cstddef>
#include <cstdint>

#include "btl_openib/base/host.h"
#include "btl_openib/memory/extents.h"

namespace openib::match {

// As much as is eager across an adapter.
inline constexpr size_t kSelfEagerLimit = 16384 + 64;

struct Limits {
    size_t unexpected_bytes = size_t{256} << 20;
    size_t job_size = 1;
    ProcessName self{};
    // A larger message to this process itself waits for its receive.
    size_t self_eager_limit = kSelfEagerLimit;
    Extents extents{};
    // From this size on, a rendezvous goes on while the application is outside MPI.
    size_t background_bytes = SIZE_MAX;
    // Called, under the lock, when a small send has to wait. Protocol::on_polling must follow
    // from then on.
    void (*on_exhausted)() = nullptr;
};

}  // namespace openib::match
