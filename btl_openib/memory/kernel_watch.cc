#include "btl_openib/memory/kernel_watch.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "btl_openib/base/thread.h"
#include "btl_openib/memory/registration.h"

namespace openib {

std::vector<AddressRange> KernelWatch::watch(AddressRange pages) {
    const std::lock_guard hold(mutex_);
    ++watches_since_count_;
    if (!has_room_) return {};
    // Only private anonymous memory is ever watched, so this spares a look at the mappings.
    if (reader_runs_ && probe(pages) == Verdict::kWatched && userfault_->watch(pages))
        return {pages};

    std::vector<AddressRange> parts;
    for (const Mapping& mapping : private_memory_.mappings_of(pages)) {
        parts.push_back(pages.within(mapping.range));
        if (!has_reader() || !watch_part(mapping, parts.back())) return {};
    }
    return parts;
}

bool KernelWatch::watch_part(const Mapping& mapping, AddressRange part) {
    const Verdict before = probe(part);
    if (before == Verdict::kUnsure) return false;
    // All of it, because mremap cannot grow a mapping that has been split. But the heap grows from
    // its last page, and would otherwise need a further mapping each time.
    AddressRange whole = mapping.range;
    if (mapping.is_heap) whole.end = std::max(whole.end - page_size(), part.end);
    if (before == Verdict::kLost) releases_->mark(whole.begin, whole.size());  // it is a new one
    // If it is watched already, this asks whether by us. A part of a huge page cannot ask that.
    if ((before == Verdict::kWatched && userfault_->watch(part)) || userfault_->watch(whole))
        return true;
    private_memory_.refuse(mapping.range);
    return false;
}

// A watched mapping does not merge with new neighbours, and a process may have only 65,530. So each
// watch and each release can add one, and a process that has many is not watched.
void KernelWatch::tend() {
    constexpr size_t kMostMappings = 16384;
    constexpr size_t kBetweenCounts = 2048;
    const std::unique_lock hold(mutex_, std::try_to_lock);
    if (!hold || !reader_runs_ ||
        watches_since_count_ + (reads_ - reads_when_counted_) / 2 < kBetweenCounts)
        return;
    watches_since_count_ = 0;
    reads_when_counted_ = reads_;
    size_t count = 0;
    for_each_mapping([&](const Mapping&) { return ++count < kMostMappings; });
    if (!std::exchange(has_room_, count < kMostMappings) || has_room_) return;
    unwatch_all();
    releases_->mark_all();
}

MemoryEvents::Verdict KernelWatch::check(std::span<const AddressRange> parts) {
    for (const AddressRange& part : parts) {
        if (const Verdict verdict = probe(part); verdict != Verdict::kWatched) return verdict;
    }
    // The call that released memory goes on as soon as its event has been read.
    if (const uint32_t reads = reads_; reads % 2 != 0) reads_.wait(reads);
    return Verdict::kWatched;
}

// Another thread's release takes microseconds once it and the reader get a core.
MemoryEvents::Verdict KernelWatch::probe(AddressRange range) const {
    constexpr int kMostTries = 8;
    for (int tries = 1;; ++tries) {
        const Verdict verdict = userfault_->probe(range);
        if (verdict != Verdict::kUnsure || tries == kMostTries) return verdict;
        std::this_thread::yield();
    }
}

bool KernelWatch::may_be_discarding() const {
    return reads_ % 2 != 0 || Clock::now() - discarded_at_.load() < std::chrono::seconds(1);
}

// A process that registers none of its own buffers needs no thread.
bool KernelWatch::has_reader() {
    if (reader_.joinable()) return true;
    try {
        reader_ = start_thread("openib-pages", log_, [this] { read_events(); });
    } catch (const std::system_error&) {
        return false;
    }
    reader_runs_.wait(false);  // a starting thread may release memory
    return true;
}

// Any thread may be waiting for this one with any lock held, so it takes none and allocates
// nothing.
void KernelWatch::read_events() {
    reader_runs_ = true;
    reader_runs_.notify_all();
    std::array<pollfd, 2> sources{{{userfault_->fd(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}}};
    while (poll(sources.data(), sources.size(), -1) < 0 || sources[1].revents == 0) {
        ++reads_;
        if (userfault_->read_events(*releases_)) discarded_at_ = Clock::now();
        ++reads_;
        reads_.notify_all();
    }
    userfault_.reset();  // an ending thread discards its stack
}

// Closing the descriptor is not enough: while a forked child has it, releases would go on waiting.
void KernelWatch::stop() {
    if (!reader_.joinable()) return;
    while (unwatch_all()) std::this_thread::yield();
    stop_.ring();
    reader_.join();
}

// True if anything was watched, or a release is under way.
bool KernelWatch::unwatch_all() const {
    bool any = false;
    for_each_mapping([&](const Mapping& mapping) {
        if (!mapping.is_private_anonymous) return true;
        const Verdict verdict = userfault_->probe(mapping.range);
        // Some kernels would let us remove another userfaultfd's watch, but none lets us take it.
        if (verdict != Verdict::kLost && userfault_->watch(mapping.range)) {
            userfault_->unwatch(mapping.range);
            any = true;
        }
        return true;
    });
    return any;
}

}  // namespace openib
