// Some transports look for a device's files before they believe in it. Only the preloaded library
// has these functions, and they touch only names that no real device has.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

namespace {

const char* stand_in(const char* path) {
    // glibc declares these paths non-null, yet programs do pass null and expect EFAULT.
    const char* volatile unchecked = path;
    if (unchecked == nullptr) return path;
    constexpr char kDeviceNodes[] = "/dev/infiniband/softhca";  // NOLINT(*-avoid-c-arrays)
    if (std::strncmp(path, kDeviceNodes, sizeof kDeviceNodes - 1) == 0) return "/dev/null";
    return std::strcmp(path, "/sys/softhca/class/infiniband") == 0 ? "/" : path;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int stat(const char* path, struct stat* status) noexcept {
    return fstatat(AT_FDCWD, stand_in(path), status, 0);
}

int stat64(const char* path, struct stat64* status) noexcept {
    return fstatat64(AT_FDCWD, stand_in(path), status, 0);
}

// What programs that were built with glibc before 2.33 call.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
int __xstat(int /*version*/, const char* path, struct stat* status) { return stat(path, status); }

int access(const char* path, int mode) noexcept {
    return faccessat(AT_FDCWD, stand_in(path), mode, 0);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
