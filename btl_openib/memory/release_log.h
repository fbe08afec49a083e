#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace openib {

// Address ranges whose pages are going away. Marking is wait-free and allocates nothing, as any
// thread's munmap or free waits for it. Whenever the reader cannot be sure of a range, it reports
// the whole address space.
class ReleaseLog {
public:
    void mark(uintptr_t begin, size_t size) noexcept {
        const uintptr_t end = size > UINTPTR_MAX - begin ? UINTPTR_MAX : begin + size;
        const uint64_t turn = marks_.fetch_add(1);
        Entry& entry = entries_[turn % kEntries];
        entry.begin = begin;
        entry.end = end;
        entry.seal = seal_of(turn, begin, end);
    }

    void mark_all() noexcept { mark(0, SIZE_MAX); }

    // Calls released(begin, end) for what was marked since the last call. One reader at a time.
    template <class Released>
    void drain(Released&& released) {
        for (const uint64_t last = marks_; read_ != last; ++read_) {
            const Entry& entry = entries_[read_ % kEntries];
            const uintptr_t begin = entry.begin;
            const uintptr_t end = entry.end;
            if (entry.seal != seal_of(read_, begin, end)) {  // overwritten, or still being written
                read_ = last;
                released(uintptr_t{0}, UINTPTR_MAX);
                return;
            }
            released(begin, end);
        }
    }

private:
    static constexpr size_t kEntries = 512;

    struct Entry {
        std::atomic<uintptr_t> begin{0};
        std::atomic<uintptr_t> end{0};
        std::atomic<uint64_t> seal{0};
    };

    static uint64_t seal_of(uint64_t turn, uint64_t begin, uint64_t end) {
        return ((turn + 1) * 0x9e3779b97f4a7c15 + begin) * 0xc2b2ae3d27d4eb4f + end;
    }

    std::atomic<uint64_t> marks_{0};
    uint64_t read_ = 0;
    std::array<Entry, kEntries> entries_;
};

}  // namespace openib
