#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace openib::perftest {

// Page-aligned room for `count` messages. Each opens with a serial number, cheap enough to check
// while the clock runs; the rest is a pattern, checked after the clock has stopped.
class Payload {
public:
    // `source` is the rank, in MPI_COMM_WORLD, to blame for wrong data.
    Payload(size_t size, int count, int source);

    std::byte* message(int index) const { return bytes_.get() + index * size_; }
    int size() const { return static_cast<int>(size_); }
    int count() const { return count_; }

    void stamp(int index, uint64_t serial) const {
        std::memcpy(message(index), &serial, sizeof serial);
    }
    void check_stamp(int index, uint64_t serial) const {
        if (std::memcmp(message(index), &serial, sizeof serial) != 0) fail_at(0);
    }

    void fill(uint64_t seed) const;
    void check_fill(uint64_t seed) const;

private:
    [[noreturn]] void fail_at(size_t offset) const;

    size_t size_;
    int count_;
    int source_;
    std::unique_ptr<std::byte, decltype(&std::free)> bytes_;
};

}  // namespace openib::perftest
