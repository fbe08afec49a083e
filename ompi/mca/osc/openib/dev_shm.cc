#include "ompi/mca/osc/openib/dev_shm.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "btl_openib/base/signals.h"

namespace openib::osc {
namespace {

// For files that are still to be made, or have no name any more.
constexpr uint64_t kSpareFraction = 4;
constexpr uint64_t kMostSpare = uint64_t{1} << 30;
// The segments of 256 ranks have less. A larger hole is hardly meant to be filled.
constexpr uint64_t kMostHoles = uint64_t{4} << 30;

struct Room {
    uint64_t total = 0;  // 0 if there is no limit
    uint64_t free = UINT64_MAX;
};

Room room_beside(int file) {
    struct statvfs status {};
    if (fstatvfs(file, &status) != 0 || status.f_blocks == 0) return {};
    return {status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize};
}

uint64_t holes_in_files() {
    constexpr int64_t kBlock = 512;
    uint64_t holes = 0;
    std::error_code error;
    for (std::filesystem::recursive_directory_iterator entry(
             "/dev/shm", std::filesystem::directory_options::skip_permission_denied, error);
         !error && entry != end(entry) && holes < kMostHoles; entry.increment(error)) {
        struct stat status {};
        if (lstat(entry->path().c_str(), &status) == 0 && S_ISREG(status.st_mode))
            holes += std::max<int64_t>(status.st_size - status.st_blocks * kBlock, 0);
    }
    return std::min(holes, kMostHoles);
}

}  // namespace

std::optional<uint64_t> bytes_to_leave(int file, uint64_t wanted) {
    const Room room = room_beside(file);
    const uint64_t spare = std::min(room.total / kSpareFraction, kMostSpare);
    if (room.free < wanted + spare) return std::nullopt;
    const uint64_t for_holes = room.free - wanted - spare;
    const uint64_t holes = for_holes >= kMostHoles ? kMostHoles : holes_in_files();
    return holes <= for_holes ? std::optional(spare + holes) : std::nullopt;
}

// In steps, because other windows of the host may be taking pages too.
int take_pages(int file, uint64_t begin, uint64_t end, uint64_t to_leave) {
    constexpr uint64_t kStepsInReserve = 256;
    constexpr uint64_t kSmallestStep = uint64_t{64} << 10;
    const SwallowedSignal file_size_limit(SIGXFSZ);
    while (begin < end) {
        const Room room = room_beside(file);
        const uint64_t step =
            std::min(end - begin, std::max(to_leave / kStepsInReserve, kSmallestStep));
        if (room.free < to_leave + step) return ENOSPC;
        const int error = posix_fallocate(file, begin, step);
        if (error != 0 && error != EINTR) return error;
        if (error == 0) begin += step;
    }
    return 0;
}

}  // namespace openib::osc
