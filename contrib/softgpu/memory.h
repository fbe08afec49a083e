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
    struct Allocation {
        uintptr_t begin;
        size_t size;
        uint64_t id;
        bool managed;
        int fd;
        std::byte* contents;
    };

    // Throws std::system_error.
    Memory();

    // At the lowest address that is free, so that addresses recur. Null if there is no room.
    void* allocate(size_t size, bool managed);
    bool release(const void* address);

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

    uintptr_t range_;
    uint64_t last_id_ = 0;
    std::map<uintptr_t, Allocation> allocations_;
};

}  // namespace softgpu
