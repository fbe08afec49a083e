#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace openib {

// Owns a file descriptor.
class Descriptor {
public:
    Descriptor(int fd, const char* call) : fd_(fd) {
        if (fd < 0) throw std::system_error(errno, std::generic_category(), call);
    }
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { close(fd_); }

    int fd() const { return fd_; }

private:
    int fd_;
};

// Wakes a thread that sleeps in epoll. Any thread may ring it.
class Bell : public Descriptor {
public:
    Bell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

    void ring() const { eventfd_write(fd(), 1); }

    void silence() const {
        eventfd_t rings = 0;
        eventfd_read(fd(), &rings);
    }
};

inline void set_nonblocking(int fd) {
    if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) {
        throw std::system_error(errno, std::generic_category(), "fcntl");
    }
}

}  // namespace openib
