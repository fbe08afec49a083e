// The pretend GPU of this process, as the interfaces that Open MPI uses see it. Thread safe.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "contrib/softgpu/copies.h"

namespace softgpu {

class Gpu {
public:
    enum class Progress : uint8_t { kBusy, kDone, kFailed };

    // What has been started on a stream so far.
    struct Mark {
        Copies::Stream* stream = nullptr;
        uint64_t count = 0;
    };

    // Ends the process if a variable is malformed.
    static Gpu& get();

    bool in_range(const void* address) const { return memory_.in_range(address); }
    std::optional<Memory::Allocation> find(const void* address);
    void* allocate(size_t size, Memory::Kind kind);
    bool release(const void* address);
    bool remap(const void* address);
    // Whether it passes for that vendor's GPU.
    bool is_of(std::string_view vendor) const { return vendor == vendor_; }
    bool is_coherent() const { return link_ != "pcie"; }
    // Calls `before_free` once, when the plain allocation with this address is about to be freed.
    bool watch(const void* address, std::function<void()> before_free);
    // A descriptor for whole pages of one allocation, or -1. `exporter` is the vendor that asks.
    int export_pages(std::string_view exporter, const void* address, size_t size, uint64_t& offset);

    bool pin(const void* address, size_t size);
    bool unpin(const void* address);

    // Null if there is none to be had.
    Copies::Stream* new_stream();
    bool copy(const Copies::Copy& copy);
    // As with CUDA, this blocks unless the host memory is pinned.
    bool start_copy(Copies::Stream& stream, const Copies::Copy& copy);
    Mark mark(Copies::Stream& stream);
    Progress progress_at(Mark mark);

    // The program's own copy, which is neither paced nor counted.
    bool copy_unseen(const Copies::Copy& copy);
    uint64_t copied_bytes();

    // As with CUDA's contexts, set for a thread that has allocated.
    static inline thread_local bool is_current = false;

private:
    Gpu();
    bool is_pinned(const void* address, size_t size) const;

    const std::string failing_;
    const std::string vendor_;
    const std::string link_;
    std::mutex mutex_;
    Memory memory_;
    Copies copies_;
    std::map<uintptr_t, size_t> pinned_;
    std::multimap<uintptr_t, std::function<void()>> watchers_;  // by allocation
    std::deque<Copies::Stream> streams_;
};

}  // namespace softgpu
