// The calls of libc through which libibverbs and libmlx5 reach the kernel. Whatever is not about
// RDMA passes through. mmap is not among them, because MPI libraries patch it: a device file is a
// memfd, which maps without help.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/netlink.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdarg>
#include <cstring>

#include "contrib/softhca/connectx/sysfs.h"
#include "contrib/softhca/connectx/uverbs.h"

namespace softhca::connectx {
namespace {

// Stands in for every pretend folder. libibverbs takes a change in its time for a new device.
constexpr const char* kAnyFolder = "/proc";

// The function that ours hides. With no lock, as a signal handler or an allocator may be first.
template <auto kOurs>
decltype(kOurs) hidden(const char* name) {
    static constinit std::atomic<void*> function = nullptr;
    if (function.load(std::memory_order_relaxed) == nullptr) function = dlsym(RTLD_NEXT, name);
    return reinterpret_cast<decltype(kOurs)>(function.load(std::memory_order_relaxed));
}

// libibverbs lists kVerbsClass, and opens each entry and its files by relative names.
struct Listing {
    DIR* folder = nullptr;
    std::vector<std::string> names;
    size_t next = 0;
    dirent entry{};
    int entry_descriptor = -1;
};
constinit thread_local Listing* listing = nullptr;

template <class Body>
int result_or_minus_one(Body body) {
    int result = -1;
    zero_or_errno([&] { result = body(); });
    return result;
}

int open_pretend(std::string_view path) {
    if (path.starts_with(kDeviceFolder)) {
        return Adapter::get().open(device_of_file(path.substr(kDeviceFolder.size())));
    }
    const std::optional<std::string> text = read_sysfs(path);
    if (!text) return open(kAnyFolder, O_PATH | O_CLOEXEC);
    const std::string line = *text + '\n';
    const int descriptor = memfd_create("softhca-sysfs", MFD_CLOEXEC);
    if (descriptor < 0 || pwrite(descriptor, line.data(), line.size(), 0) >= 0) return descriptor;
    close(descriptor);
    throw Failure(EIO);
}

// Nothing if the file is a real one.
std::optional<int> try_open(int folder, const char* path) {
    if (is_pretend_path(path)) return result_or_minus_one([&] { return open_pretend(path); });
    if (listing == nullptr || listing->next == 0) return std::nullopt;
    const std::string entry = fmt::format("{}/{}", kVerbsClass, &listing->entry.d_name[0]);
    if (folder == dirfd(listing->folder)) {
        return listing->entry_descriptor = result_or_minus_one([&] { return open_pretend(entry); });
    }
    if (folder != listing->entry_descriptor) return std::nullopt;
    return result_or_minus_one([&] { return open_pretend(entry + '/' + path); });
}

// A real path of the same kind, or an empty one, which gives ENOENT.
const char* stand_in_for(const char* path) {
    if (!is_pretend_path(path)) return path;
    const char* real = "";
    zero_or_errno([&] {
        const std::string_view text(path);
        if (text.starts_with(kDeviceFolder)) {
            device_of_file(text.substr(kDeviceFolder.size()));
            real = "/dev/null";
        } else {
            real = read_sysfs(text) ? "/proc/version" : kAnyFolder;
        }
    });
    return real;
}

mode_t mode_if_any(int flags, va_list arguments) {
    return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t)
                                                                      : 0;
}

}  // namespace

// Under other names in C++, because libc's headers define some of these inline.
// NOLINTBEGIN(cert-dcl50-cpp)
int our_open(const char* path, int flags, ...) __asm__("open");
int our_openat(int folder, const char* path, int flags, ...) __asm__("openat");
int our_checked_open(const char* path, int flags) __asm__("__open_2");
int our_checked_openat(int folder, const char* path, int flags) __asm__("__openat_2");
int our_close(int descriptor) __asm__("close");
ssize_t our_write(int descriptor, const void* bytes, size_t size) __asm__("write");
int our_ioctl(int descriptor, unsigned long request, ...) __asm__("ioctl");
int our_socket(int family, int type, int protocol) __asm__("socket");
int our_access(const char* path, int mode) __asm__("access");
int our_stat(const char* path, struct stat* status) __asm__("stat");
int our_fstat(int descriptor, struct stat* status) __asm__("fstat");
// What programs that were built with glibc before 2.33 call.
int our_old_stat(int version, const char* path, struct stat* status) __asm__("__xstat");
int our_old_fstat(int version, int descriptor, struct stat* status) __asm__("__fxstat");
char* our_realpath(const char* path, char* buffer) __asm__("realpath");
char* our_checked_realpath(const char* path, char* buffer, size_t size) __asm__("__realpath_chk");
DIR* our_opendir(const char* path) __asm__("opendir");
dirent* our_readdir(DIR* folder) __asm__("readdir");
int our_closedir(DIR* folder) __asm__("closedir");

int our_open(const char* path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const mode_t mode = mode_if_any(flags, arguments);
    va_end(arguments);
    if (const std::optional<int> result = try_open(AT_FDCWD, path)) return *result;
    return hidden<our_open>("open")(path, flags, mode);
}

int our_openat(int folder, const char* path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const mode_t mode = mode_if_any(flags, arguments);
    va_end(arguments);
    if (const std::optional<int> result = try_open(folder, path)) return *result;
    return hidden<our_openat>("openat")(folder, path, flags, mode);
}

int our_checked_open(const char* path, int flags) { return our_open(path, flags, 0); }

int our_checked_openat(int folder, const char* path, int flags) {
    return our_openat(folder, path, flags, 0);
}

int our_close(int descriptor) {
    if (session_of(descriptor) != nullptr) Adapter::get().close(descriptor);
    return hidden<our_close>("close")(descriptor);
}

ssize_t our_write(int descriptor, const void* bytes, size_t size) {
    Session* session = session_of(descriptor);
    if (session == nullptr) return hidden<our_write>("write")(descriptor, bytes, size);
    const int error = zero_or_errno([&] {
        run_write_command(*session, {static_cast<const char*>(bytes), size});
    });
    return error == 0 ? static_cast<ssize_t>(size) : -1;
}

int our_ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void* argument = va_arg(arguments, void*);
    va_end(arguments);
    Session* session = session_of(descriptor);
    if (session == nullptr || request != RDMA_VERBS_IOCTL)
        return hidden<our_ioctl>("ioctl")(descriptor, request, argument);
    return zero_or_minus_one(
        [&] { run_ioctl_method(*session, *static_cast<ib_uverbs_ioctl_hdr*>(argument)); });
}
// NOLINTEND(cert-dcl50-cpp)

// Without netlink, libibverbs looks in sysfs.
int our_socket(int family, int type, int protocol) {
    if (family != AF_NETLINK || protocol != NETLINK_RDMA)
        return hidden<our_socket>("socket")(family, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}

int our_access(const char* path, int mode) {
    return faccessat(AT_FDCWD, stand_in_for(path), mode, 0);
}

int our_stat(const char* path, struct stat* status) {
    return fstatat(AT_FDCWD, stand_in_for(path), status, 0);
}

int our_fstat(int descriptor, struct stat* status) {
    if (session_of(descriptor) != nullptr) return our_stat("/dev/null", status);
    return hidden<our_fstat>("fstat")(descriptor, status);
}

int our_old_stat(int /*version*/, const char* path, struct stat* status) {
    return our_stat(path, status);
}

int our_old_fstat(int /*version*/, int descriptor, struct stat* status) {
    return our_fstat(descriptor, status);
}

// Not through libc's realpath, of whose two versions dlsym may find the old one.
char* our_realpath(const char* path, char* buffer) {
    return our_checked_realpath(path, buffer, PATH_MAX);
}

char* our_checked_realpath(const char* path, char* buffer, size_t size) {
    if (!is_pretend_path(path))
        return hidden<our_checked_realpath>("__realpath_chk")(path, buffer, size);
    if (our_access(path, F_OK) != 0) return nullptr;
    return object_or_null([&] {
        const std::string real = follow_links(path);
        require(real.size() < size, ENAMETOOLONG);
        if (buffer == nullptr) return strdup(real.c_str());
        buffer[real.copy(buffer, real.size())] = '\0';
        return buffer;
    });
}

DIR* our_opendir(const char* path) {
    const auto real = hidden<our_opendir>("opendir");
    if (!is_pretend_path(path)) return real(path);
    return object_or_null([&] {
        require(path == kVerbsClass && listing == nullptr, ENOENT);
        auto fresh = std::make_unique<Listing>();
        fresh->names = device_file_names();
        fresh->folder = made(real(kAnyFolder));
        listing = fresh.release();
        return listing->folder;
    });
}

dirent* our_readdir(DIR* folder) {
    if (listing == nullptr || folder != listing->folder)
        return hidden<our_readdir>("readdir")(folder);
    if (listing->next == listing->names.size()) return nullptr;
    listing->entry = {};
    listing->names[listing->next++].copy(listing->entry.d_name, sizeof listing->entry.d_name - 1);
    return &listing->entry;
}

int our_closedir(DIR* folder) {
    if (listing != nullptr && folder == listing->folder) delete std::exchange(listing, nullptr);
    return hidden<our_closedir>("closedir")(folder);
}

}  // namespace softhca::connectx
