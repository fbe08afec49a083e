// Copies of many blocks between the host and a GPU: their bytes, and how many calls they cost.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "btl_openib/gpu/block_copies.h"
#include "tests/unit/host_gpu.h"

namespace openib::gpu {
namespace {

using Direction = Accelerator::Direction;
using Extents = std::vector<std::pair<size_t, size_t>>;  // offset and length

struct CountingGpu : HostGpu {
    void copy(void* to, const void* from, size_t size) override {
        ++calls;
        HostGpu::copy(to, from, size);
    }
    bool copy_rows(std::span<const Rows> all, Direction direction) override {
        if (!has_rows) return false;
        for (const Rows& rows : all) {
            ++calls;
            EXPECT_GE(std::min(rows.gpu_pitch, rows.host_pitch), rows.length);
            for (size_t row = 0; row < rows.count; ++row) {
                void* from = reinterpret_cast<void*>(rows.gpu + row * rows.gpu_pitch);
                void* to = rows.host + row * rows.host_pitch;
                if (direction == Direction::kToGpu) std::swap(from, to);
                std::memcpy(to, from, rows.length);
            }
        }
        return true;
    }

    bool has_rows = true;
    size_t calls = 0;
};

// Checks every byte at both ends, and gives the number of calls.
size_t calls_to_copy(const Extents& extents, Direction direction, bool has_rows = true) {
    size_t end = 0;
    size_t size = 0;
    for (const auto& [offset, length] : extents) {
        end = std::max(end, offset + length);
        size += length;
    }
    std::minstd_rand random(size);
    std::vector<uint8_t> memory(end);
    std::vector<uint8_t> packed(size);
    std::ranges::generate(memory, std::ref(random));
    std::ranges::generate(packed, std::ref(random));
    std::vector<uint8_t> expected_memory = memory;
    std::vector<uint8_t> expected_packed = packed;

    CountingGpu gpu;
    gpu.has_rows = has_rows;
    BlockCopies copies(gpu, direction);
    size_t at = 0;
    for (const auto& [offset, length] : extents) {
        if (direction == Direction::kToGpu) {
            copies.add(&memory[offset], &packed[at], length);
            std::memcpy(&expected_memory[offset], &packed[at], length);
        } else {
            copies.add(&packed[at], &memory[offset], length);
            std::memcpy(&expected_packed[at], &memory[offset], length);
        }
        at += length;
    }
    copies.finish();
    EXPECT_TRUE(memory == expected_memory && packed == expected_packed);
    return gpu.calls;
}

Extents array_of(const Extents& fields, size_t stride) {
    Extents extents;
    for (size_t index = 0; index < 100; ++index) {
        for (const auto& [offset, length] : fields)
            extents.emplace_back(index * stride + offset, length);
    }
    return extents;
}

TEST(GpuBlocks, AVectorIsOneCallInEitherOrder) {
    for (const Direction direction : {Direction::kToGpu, Direction::kToHost}) {
        for (const size_t stride : {16, 5000}) {
            Extents extents = array_of({{3, 8}}, stride);
            EXPECT_EQ(calls_to_copy(extents, direction), 1U);
            std::ranges::reverse(extents);
            EXPECT_EQ(calls_to_copy(extents, direction), 1U);
            EXPECT_EQ(calls_to_copy(extents, direction, false), extents.size());
        }
    }
}

TEST(GpuBlocks, StructuresAreOneCallToReadAndOneForEachFieldToWrite) {
    const Extents extents = array_of({{0, 2}, {4, 4}, {16, 8}}, 32);
    EXPECT_EQ(calls_to_copy(extents, Direction::kToHost), 1U);
    EXPECT_EQ(calls_to_copy(extents, Direction::kToGpu), 3U);
}

TEST(GpuBlocks, RandomBlocksArriveAndGapsStay) {
    for (unsigned seed = 1; seed <= 200; ++seed) {
        SCOPED_TRACE(seed);
        std::mt19937 random(seed);
        const size_t gap_unit = seed % 2 != 0 ? 1 : 700;
        Extents extents;
        for (size_t offset = 0, left = 1 + random() % 40; left != 0; --left) {
            extents.emplace_back(offset, 1 + random() % 3);
            offset += extents.back().second + random() % 3 * gap_unit;
        }
        std::ranges::shuffle(extents, random);
        calls_to_copy(extents, Direction::kToGpu);
        // What is only read may overlap.
        extents.push_back(extents.front());
        extents.emplace_back(extents.front().first + 1, extents.front().second);
        calls_to_copy(extents, Direction::kToHost);
    }
}

}  // namespace
}  // namespace openib::gpu
