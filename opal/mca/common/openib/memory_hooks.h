#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "btl_openib/memory/mappings.h"

namespace openib {

// Open MPI's memory hooks, with their gaps closed. They see only calls of the C library, so they
// are for users who ask for them. One instance may be started at a time.
class MemoryHooks final : public MemoryEvents {
public:
    // Patches the C library and tries each way of releasing pages. Null if one goes unseen.
    static std::unique_ptr<MemoryHooks> install();
    ~MemoryHooks() override { stop(); }

    void start(ReleaseLog& log) override;
    void stop() override;

    std::vector<AddressRange> watch(AddressRange pages) override;
    Verdict check(std::span<const AddressRange> parts) override;

private:
    // The first instructions of a hooked function, as they were when the self-test passed.
    struct Prologue {
        const void* function;
        std::array<std::byte, 16> code;
    };

    bool are_intact();

    std::vector<Prologue> prologues_;
    std::atomic<bool> overwritten_{false};
    PrivateMemory private_memory_;
};

}  // namespace openib
