#include "contrib/softhca/bell.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <thread>

#include "contrib/softhca/support.h"

namespace softhca {
namespace {

class Address {
public:
    explicit Address(uint64_t name) {
        address_.sun_family = AF_UNIX;
        (void)std::snprintf(address_.sun_path + 1, kNameLength + 1, "softhca-%016" PRIx64, name);
    }
    [[nodiscard]] const sockaddr* get() const {
        return reinterpret_cast<const sockaddr*>(&address_);
    }
    static constexpr size_t kNameLength = 24;
    static constexpr socklen_t kSize = offsetof(sockaddr_un, sun_path) + 1 + kNameLength;

private:
    sockaddr_un address_{};
};

int open_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); }

}  // namespace

Bell::Bell() : Bell(unique_number()) {}

Bell::Bell(uint64_t name) : name_(name), fd_(open_socket()) {
    if (fd_ < 0) throw Failure(errno);
    while (bind(fd_, Address(name).get(), Address::kSize) != 0) {
        if (const int error = errno; error != EADDRINUSE) {
            close();
            throw Failure(error);
        }
        std::this_thread::sleep_for(1ms);
    }
}

Bell::~Bell() { close(); }

void Bell::close() {
    if (fd_ >= 0) ::close(fd_);
    fd_ = -1;
}

void Bell::wait() const {
    char byte = 0;
    if (recv(fd_, &byte, 1, MSG_PEEK) < 0) throw Failure(errno);
}

void Bell::silence() const {
    char byte = 0;
    while (recv(fd_, &byte, 1, MSG_DONTWAIT) > 0) continue;
}

// An unread datagram is charged to its sender, so a lasting socket would fill up.
void Bell::ring(uint64_t name) {
    const int fd = open_socket();
    if (fd < 0) return warn("out of file descriptors: an event cannot wake its reader");
    sendto(fd, "", 1, MSG_DONTWAIT, Address(name).get(), Address::kSize);
    ::close(fd);
}

bool Bell::exists(uint64_t name) {
    const int fd = open_socket();
    if (fd < 0) return true;
    const bool gone =
        connect(fd, Address(name).get(), Address::kSize) != 0 && errno == ECONNREFUSED;
    ::close(fd);
    return !gone;
}

}  // namespace softhca
