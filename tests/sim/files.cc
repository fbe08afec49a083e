#include "tests/sim/files.h"

#include <algorithm>

namespace openib::sim {
namespace {

constexpr int kFirstDescriptor = 1 << 30;  // above any real one

std::vector<File*> files_by_number;
size_t files_open = 0;

}  // namespace

File::File() : fd_(kFirstDescriptor + static_cast<int>(files_by_number.size())) {
    files_by_number.push_back(this);
    ++files_open;
}

File::~File() {
    if (watcher_) {
        std::erase(watcher_->watched_, this);
        std::erase(watcher_->ready_, this);
    }
    files_by_number[fd_ - kFirstDescriptor] = nullptr;
    if (--files_open == 0) files_by_number.clear();
}

File* File::find(int fd) {
    if (fd < kFirstDescriptor) return nullptr;
    const auto number = static_cast<size_t>(fd - kFirstDescriptor);
    if (number >= files_by_number.size() || !files_by_number[number])
        fail("a descriptor was used after it had been closed");
    return files_by_number[number];
}

size_t File::open_count() { return files_open; }

void File::announce() {
    if (!watcher_ || std::ranges::count(watcher_->ready_, this) != 0) return;
    watcher_->ready_.push_back(this);
    watcher_->sleepers_.wake_one();
}

Epoll::~Epoll() {
    for (File* file : watched_) file->watcher_ = nullptr;
}

void Epoll::add(File& file, epoll_event interest) {
    if (file.watcher_ || !(interest.events & EPOLLET)) fail("this use of epoll is not simulated");
    file.watcher_ = this;
    file.interest_ = interest;
    watched_.push_back(&file);
    if (file.is_readable()) file.announce();
}

// It always gives way first, so that a thread which never has to sleep does not stop the clock.
int Epoll::wait(epoll_event* events, int room, Time deadline) {
    do {
        sleepers_.wait("epoll", ready_.empty() ? deadline : now());
        std::erase_if(ready_, [](const File* file) { return !file->is_readable(); });
    } while (ready_.empty() && now() < deadline);
    const int count = std::min(room, static_cast<int>(ready_.size()));
    std::transform(ready_.begin(), ready_.begin() + count, events,
                   [](const File* file) { return file->interest_; });
    ready_.erase(ready_.begin(), ready_.begin() + count);
    return count;
}

}  // namespace openib::sim
