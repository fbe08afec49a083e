#include "contrib/softhca/connectx/event_file.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "contrib/softhca/support.h"

namespace softhca::connectx {

EventFile::EventFile(size_t event_bytes) : event_bytes_(event_bytes) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
        throw Failure(errno);
    reader_ = ends[0];
    writer_ = ends[1];
}

EventFile::~EventFile() { close(writer_); }

void EventFile::post(uint64_t element, uint32_t type) {
    backlog_.push_back({element, type, 0});
    flush();
}

void EventFile::flush() {
    while (!backlog_.empty() &&
           send(writer_, &backlog_.front(), event_bytes_, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
        backlog_.pop_front();
    }
}

uint32_t EventFile::withdraw(uint64_t element) {
    std::deque<ib_uverbs_async_event_desc> unread;
    ib_uverbs_async_event_desc event{};
    while (recv(reader_, &event, event_bytes_, MSG_DONTWAIT) > 0) unread.push_back(event);
    backlog_.insert(backlog_.begin(), unread.begin(), unread.end());
    const size_t withdrawn =
        std::erase_if(backlog_, [&](const auto& next) { return next.element == element; });
    flush();
    return withdrawn;
}

void EventSource::raise(uint32_t type) {
    if (file_ == nullptr) return;
    file_->post(element_, type);
    ++raised_;
}

uint32_t EventSource::finish() {
    if (file_ != nullptr && raised_ != 0) raised_ -= file_->withdraw(element_);
    file_ = nullptr;
    return raised_;
}

}  // namespace softhca::connectx
