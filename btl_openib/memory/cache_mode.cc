#include "btl_openib/memory/cache_mode.h"

#include <fmt/format.h>

#include <array>

#include "btl_openib/base/error.h"
#include "btl_openib/memory/userfault.h"

namespace openib {

CacheMode CacheMode::choose(bool cache_is_on, bool hooks_are_allowed) {
    if (!cache_is_on) return {kOff, "btl_openib_cache_registrations or mpi_leave_pinned is 0"};
    try {
        const Userfault trial;
        return {kUserfaultfd};
    } catch (const Error& error) {
        return {hooks_are_allowed ? kHooks : kOwnMemory, error.what()};
    }
}

const char* CacheMode::name() const {
    return std::array{"userfaultfd", "hooks", "own-memory", "off"}.at(kind);
}

std::string CacheMode::describe() const {
    constexpr std::array kKeeps{
        "buffers stay registered until the kernel reports their release",
        "buffers stay registered until the C library releases them",
        "only memory from MPI_Alloc_mem and MPI_Win_allocate stays registered",
        "every buffer is registered for each use"};
    return fmt::format("{} ({}){}{}", name(), kKeeps.at(kind), obstacle.empty() ? "" : ", because ",
                       obstacle);
}

}  // namespace openib
