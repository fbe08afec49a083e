#include "tests/sim/heap.h"

#ifdef __SANITIZE_ADDRESS__

void openib::sim::use_fresh_heap() {}

#else

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <new>

#include "tests/sim/scheduler.h"

namespace openib::sim {
namespace {

// A free list for each size, in front of one range of addresses that is used from its start.
class Heap {
public:
    void open() {
        void* start = mmap(reinterpret_cast<void*>(kStart), kRoom, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) fail("there is no room for the heap");
        syscall(SYS_madvise, start, kRoom, MADV_HUGEPAGE);
        start_ = next_ = reinterpret_cast<uintptr_t>(start);
    }

    void* allocate(size_t size, size_t alignment) {
        if (start_ == 0) {
            void* bytes = nullptr;
            if (posix_memalign(&bytes, alignment, size) != 0) throw std::bad_alloc();
            return bytes;
        }
        const auto [list, rounded] = size_class(size + alignment);
        auto block = reinterpret_cast<uintptr_t>(free_[list]);
        if (block != 0) {
            free_[list] = *static_cast<void**>(free_[list]);
        } else {
            if (rounded > start_ + kRoom - next_) throw std::bad_alloc();
            block = std::exchange(next_, next_ + rounded);
        }
        const uintptr_t bytes = (block + alignment) & ~(alignment - 1);
        reinterpret_cast<Header*>(bytes)[-1] = {size, list, static_cast<uint32_t>(bytes - block)};
        return reinterpret_cast<void*>(bytes);
    }

    void release(void* bytes) {
        const auto address = reinterpret_cast<uintptr_t>(bytes);
        if (start_ == 0 || address - start_ >= kRoom) return std::free(bytes);
        const Header header = static_cast<Header*>(bytes)[-1];
        std::memset(bytes, 0xdd, std::min(header.size, kLargestSmall));  // spoils a later use
        void* block = reinterpret_cast<void*>(address - header.offset);
        *static_cast<void**>(block) = std::exchange(free_[header.list], block);
    }

private:
    static constexpr uintptr_t kStart = uintptr_t{1} << 45;
    static constexpr size_t kRoom = size_t{64} << 30;
    static constexpr size_t kLargestSmall = 1024;

    struct Header {
        size_t size;
        uint32_t list;
        uint32_t offset;  // from the start of the block
    };

    // Multiples of 16 bytes, and then eight sizes for each power of two.
    static std::pair<uint32_t, size_t> size_class(size_t size) {
        const unsigned shift = size <= kLargestSmall ? 4 : std::bit_width(size - 1) - 4;
        const size_t steps = ((size - 1) >> shift) + 1;
        return {size <= kLargestSmall ? steps : 8 * shift + steps, steps << shift};
    }

    uintptr_t start_ = 0;
    uintptr_t next_ = 0;
    std::array<void*, 512> free_{};
};

constinit Heap heap;

}  // namespace

void use_fresh_heap() { heap.open(); }

}  // namespace openib::sim

// The library's other forms call these.
void* operator new(size_t size) { return openib::sim::heap.allocate(size, 16); }
void* operator new(size_t size, std::align_val_t alignment) {
    return openib::sim::heap.allocate(size, std::max<size_t>(static_cast<size_t>(alignment), 16));
}
[[gnu::noinline]] void operator delete(void* bytes) noexcept { openib::sim::heap.release(bytes); }
[[gnu::noinline]] void operator delete(void* bytes, size_t) noexcept {
    openib::sim::heap.release(bytes);
}
[[gnu::noinline]] void operator delete(void* bytes, std::align_val_t) noexcept {
    openib::sim::heap.release(bytes);
}

#endif
