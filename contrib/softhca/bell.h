// A descriptor that any process on the fabric can make readable. It is a datagram socket in the
// abstract namespace, so it leaves no file, and its name lasts exactly as long as its owner.
#pragma once

#include <cstdint>

namespace softhca {

class Bell {
public:
    // Takes a fresh name.
    Bell();
    // Waits until the name is free, which makes it a lock that needs no memory.
    explicit Bell(uint64_t name);
    ~Bell();
    Bell(const Bell&) = delete;
    Bell& operator=(const Bell&) = delete;

    [[nodiscard]] uint64_t name() const { return name_; }
    [[nodiscard]] int fd() const { return fd_; }
    // Fails as read() would: with EAGAIN if the user made the descriptor non-blocking, or EINTR.
    void wait() const;
    void silence() const;
    // A forked child calls this, so as not to keep the name alive.
    void close();

    static void ring(uint64_t name);
    static bool exists(uint64_t name);

private:
    uint64_t name_;
    int fd_;
};

}  // namespace softhca
