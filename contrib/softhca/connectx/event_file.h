// The descriptor from which libibverbs reads completion events, or asynchronous ones.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <cstddef>
#include <cstdint>
#include <deque>

namespace softhca::connectx {

class EventFile {
public:
    // A completion event is the first 8 bytes of an asynchronous one.
    explicit EventFile(size_t event_bytes);
    ~EventFile();
    EventFile(const EventFile&) = delete;
    EventFile& operator=(const EventFile&) = delete;

    // libibverbs closes it.
    [[nodiscard]] int reader() const { return reader_; }
    void post(uint64_t element, uint32_t type = 0);
    // Passes on the events for which the socket had no room.
    void flush();
    // Takes back an object's unread events, and says how many there were.
    uint32_t withdraw(uint64_t element);

private:
    size_t event_bytes_;
    int reader_ = -1;
    int writer_ = -1;
    std::deque<ib_uverbs_async_event_desc> backlog_;
};

// The events of one object. Destroying it, libibverbs waits until it has seen as many acknowledged.
class EventSource {
public:
    EventSource(EventFile* file, uint64_t element) : file_(file), element_(element) {}

    void raise(uint32_t type = 0);
    // Withdraws the unread ones, and says how many were read.
    uint32_t finish();

private:
    EventFile* file_;  // null if there is none, or no more
    uint64_t element_;
    uint32_t raised_ = 0;
};

}  // namespace softhca::connectx
