#include "btl_openib/verbs/provider_locks.h"

#include <string_view>

#include "btl_openib/verbs/handles.h"

namespace openib {
namespace {

constexpr const char* kSingleThreaded = "MLX5_SINGLE_THREADED";

std::mutex variable_mutex;

}  // namespace

// Changing a variable that exists replaces one pointer, so a getenv on another thread is safe.
ProviderLocks::ProviderLocks() : hiding_(variable_mutex) {
    const char* value = std::getenv(kSingleThreaded);
    if (value && std::string_view(value) == "1") {
        setenv(kSingleThreaded, "0", 1);
    } else {
        hiding_.unlock();
    }
}

// libmlx5 keeps one answer for the process, from when anyone, librdmacm too, last opened a device.
ProviderLocks::ProviderLocks(const ibv_context& context) : ProviderLocks() {
    if (!hiding_) return;
    const ContextHandle reads_it_again(ibv_open_device(context.device));
}

ProviderLocks::~ProviderLocks() {
    if (!hiding_) return;
    const int reason = errno;
    setenv(kSingleThreaded, "1", 1);
    errno = reason;
}

}  // namespace openib
