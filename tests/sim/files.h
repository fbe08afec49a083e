// Simulated file descriptors: eventfd, epoll, and the adapters' channels of events.
#pragma once

#include <sys/epoll.h>

#include <deque>
#include <optional>

#include "tests/sim/scheduler.h"

namespace openib::sim {

class Epoll;

class File {
public:
    File();
    File(const File&) = delete;
    File& operator=(const File&) = delete;
    virtual ~File();

    // Null if the descriptor is not a simulated one.
    static File* find(int fd);
    static size_t open_count();

    int fd() const { return fd_; }
    virtual bool is_readable() const = 0;

protected:
    void announce();

private:
    friend class Epoll;

    int fd_;
    Epoll* watcher_ = nullptr;
    epoll_event interest_{};
};

// Reading never blocks.
template <class Event>
class EventFile : public File {
public:
    bool is_readable() const override { return !events_.empty(); }

    void push(Event event) {
        events_.push_back(std::move(event));
        announce();
    }

    std::optional<Event> pop() {
        if (events_.empty()) return std::nullopt;
        std::optional<Event> event(std::move(events_.front()));
        events_.pop_front();
        return event;
    }

    void discard(const auto& is_stale) { std::erase_if(events_, is_stale); }

private:
    std::deque<Event> events_;
};

class EventCounter : public File {
public:
    bool is_readable() const override { return count_ != 0; }
    uint64_t take() { return std::exchange(count_, 0); }

    void add(uint64_t amount) {
        count_ += amount;
        announce();
    }

private:
    uint64_t count_ = 0;
};

// Edge-triggered only, and a file may be in one of them.
class Epoll : public File {
public:
    ~Epoll() override;

    bool is_readable() const override { return !ready_.empty(); }
    void add(File& file, epoll_event interest);
    int wait(epoll_event* events, int room, Time deadline);

private:
    friend class File;

    std::vector<File*> watched_;
    std::vector<File*> ready_;
    WaitList sleepers_;
};

}  // namespace openib::sim
