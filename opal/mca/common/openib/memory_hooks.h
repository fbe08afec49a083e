#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "btl_openib/base/host.h"

namespace openib {

// Open MPI's memory hooks, with their gaps closed. One instance may watch at a time.
//
// Not seen: pages replaced by system calls that all bypass the C library's functions for them, and
// a mapped file cut short by another process or by opening it with O_TRUNC.
class MemoryHooks : public MemoryEvents {
public:
    MemoryHooks() = default;
    MemoryHooks(const MemoryHooks&) = delete;
    MemoryHooks& operator=(const MemoryHooks&) = delete;
    ~MemoryHooks() override { stop(); }

    // Tries each way of releasing pages, and is false if one goes unseen.
    bool watch(ReleaseLog& log) override;
    void unwatch() override { stop(); }
    bool catch_up() override;

private:
    // The first instructions of a hooked function, as they were when the self-test passed.
    struct Prologue {
        const void* function;
        std::array<std::byte, 16> code;
    };

    void stop();

    ReleaseLog* log_ = nullptr;
    std::vector<Prologue> prologues_;
    uint64_t unloaded_libraries_ = 0;
};

}  // namespace openib
