// The pretend GPU's memory. An allocation is a memfd of its own, so a registration that outlives it
// reaches the old pages, as on a real one. Programs get addresses in a range that nothing may
// touch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace softgpu {

class Memory {
public:
    enum class Kind : uint8_t { kPlain, kManaged, kMapped };

    struct Allocation {
        uintptr_t begin;
        size_t size;
        uint64_t id;
        Kind kind;
        int fd;
        std::byte* contents;
    };

    // A capacity of 0 is no limit. Throws std::system_error.
    explicit Memory(size_t capacity);

    // At the lowest address that is free, so that addresses recur. Null if there is no room.
    void* allocate(size_t size, Kind kind);
    // The pages count against the capacity for as long as an adapter has any of them registered.
    bool release(const void* address);
    // Puts new pages behind an allocation of the kind kMapped.
    bool remap(const void* address);

    // Needs no lock.
    bool in_range(const void* address) const {
        return reinterpret_cast<uintptr_t>(address) - range_ < kRangeSize;
    }
    const Allocation* find(const void* address) const;
    // Where the processor can reach these bytes, which may be the host's. Null if they overrun
    // their allocation or have none.
    void* resolve(const void* address, size_t size) const;

    static size_t whole_pages(size_t size);

private:
    static constexpr size_t kRangeSize = size_t{32} << 30;

    bool back(Allocation& allocation);
    void give_up_pages(const Allocation& allocation);
    void reclaim();

    const size_t capacity_;
    size_t used_ = 0;
    std::map<int, size_t> freed_;  // the sizes of pages that may still be registered, by memfd
    uintptr_t range_;
    uint64_t last_id_ = 0;
    std::map<uintptr_t, Allocation> allocations_;
};

}  // namespace softgpu
