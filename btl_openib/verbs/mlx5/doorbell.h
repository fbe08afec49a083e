// The register through which an mlx5 adapter learns of new requests, and the barriers around it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace openib::mlx5 {

#if defined(__x86_64__)
inline constexpr bool kProcessorIsKnown = true;
inline void order_stores_for_device() { asm volatile("" ::: "memory"); }
inline void order_loads_from_device() { asm volatile("" ::: "memory"); }
inline void flush_register_stores() { asm volatile("sfence" ::: "memory"); }
#elif defined(__aarch64__)
inline constexpr bool kProcessorIsKnown = true;
inline void order_stores_for_device() { asm volatile("dmb oshst" ::: "memory"); }
inline void order_loads_from_device() { asm volatile("dmb oshld" ::: "memory"); }
inline void flush_register_stores() { asm volatile("dsb st" ::: "memory"); }
#else
// The direct back end is never chosen.
inline constexpr bool kProcessorIsKnown = false;
inline void order_stores_for_device() { __builtin_trap(); }
inline void order_loads_from_device() { __builtin_trap(); }
inline void flush_register_stores() { __builtin_trap(); }
#endif

// Send queues are made of blocks, and their entries of segments.
inline constexpr size_t kBlock = 64;
inline constexpr size_t kSegment = 16;
inline constexpr size_t kLargestEntry = 63 * kSegment;

// Sets a doorbell record, once all that it announces is in memory.
inline void publish(uint32_t* record, uint32_t count) {
    order_stores_for_device();
    __atomic_store_n(record, __builtin_bswap32(count), __ATOMIC_RELEASE);
}

// All queue pairs of a thread domain share one. It has two halves, which take turns.
class Doorbell {
public:
    void attach(void* address, uint32_t half_size) {
        half_ = reinterpret_cast<uintptr_t>(address);
        other_half_ = half_ ^ (half_ + half_size);
        half_size_ = half_size;
    }
    bool attached() const { return half_ != 0; }
    bool is_at(const void* address) const {
        const auto wanted = reinterpret_cast<uintptr_t>(address);
        return half_ == wanted || (half_ ^ other_half_) == wanted;
    }

    // An entry that fits is written whole (BlueFlame), which saves the adapter fetching it.
    [[gnu::always_inline]] void ring(const std::byte* entry, size_t size) {
        using Chunk [[gnu::vector_size(16), gnu::may_alias]] = uint64_t;
        const uintptr_t half = half_;
        const bool whole = size <= half_size_ && size > kSegment;
        flush_register_stores();
        if (whole) [[likely]] {
            const auto copy_block = [&](size_t offset) __attribute__((always_inline)) {
                auto* to = reinterpret_cast<volatile Chunk*>(half + offset);
                const auto* from = reinterpret_cast<const Chunk*>(entry + offset);
#pragma GCC unroll 4
                for (size_t chunk = 0; chunk < kBlock / sizeof(Chunk); ++chunk) *to++ = *from++;
            };
            copy_block(0);
            if (size > kBlock) copy_block(kBlock);
            for (size_t offset = 2 * kBlock; offset < size; offset += kBlock) copy_block(offset);
        } else {
            uint64_t start = 0;
            std::memcpy(&start, entry, sizeof start);
            *reinterpret_cast<volatile uint64_t*>(half) = start;
        }
        // Or the next thread's store, from another processor, could overtake this one.
        flush_register_stores();
        half_ = half ^ other_half_;
    }

    // Where an entry that will wrap round the end of its queue is put together.
    std::byte* workbench() { return workbench_; }

private:
    uintptr_t half_ = 0;
    uintptr_t other_half_ = 0;  // what to change in the address
    size_t half_size_ = 0;      // 0 without BlueFlame
    alignas(kBlock) std::byte workbench_[kLargestEntry + kSegment]{};
};

}  // namespace openib::mlx5
