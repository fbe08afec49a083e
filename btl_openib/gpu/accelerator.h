// What the transport asks of a GPU's driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "btl_openib/memory/registration.h"

namespace openib::gpu {

// Thread safe. A failure that leaves no way to move the data ends the job, with a message.
class Accelerator {
public:
    enum class Direction : uint8_t { kToHost, kToGpu };

    static constexpr int kCurrentGpu = -1;  // the calling thread's

    // Gets the start of an allocation that is about to be freed, on the thread that frees it. It
    // must not call the accelerator, or wait for a thread that does.
    using FreeListener = std::function<void(uintptr_t begin)>;

    // `count` blocks of `length` bytes, which at each end start a pitch apart and do not overlap.
    struct Rows {
        uintptr_t gpu;
        size_t gpu_pitch;
        std::byte* host;
        size_t host_pitch;
        size_t length;
        size_t count;
    };

    // A copy under way.
    struct Event;

    virtual ~Accelerator() = default;

    // True if the processor must not touch it. This and allocation_of() also prepare a thread that
    // has not used the GPU yet.
    virtual bool holds(const void* address) = 0;
    // Nothing for host memory, for memory that migrates, and if the driver cannot identify it.
    virtual std::optional<Allocation> allocation_of(const void* address) = 0;
    // False once it has been freed. For a thread that does nothing else with the GPU.
    virtual bool is_live(const Allocation& allocation) {
        const auto now = allocation_of(reinterpret_cast<void*>(allocation.begin));
        return now && now->id == allocation.id;
    }
    // True if the listener will hear of this allocation's end.
    virtual bool watch(const Allocation& /*allocation*/) { return false; }
    // Waits for a call of the previous one that is under way.
    virtual void set_free_listener(const FreeListener& /*listener*/) {}

    // For whole pages. Nothing if the driver cannot. The caller closes the descriptor.
    virtual std::optional<Dmabuf> export_dmabuf(uintptr_t begin, size_t size) = 0;
    // The GPU's PCI device in sysfs; empty if unknown.
    virtual std::string pci_folder(int gpu) = 0;
    // Whether a coherent link joins it to the processor, in place of PCIe.
    virtual bool is_coherent(int /*gpu*/) { return false; }

    // Between any two kinds of memory. It returns when the bytes have arrived.
    virtual void copy(void* to, const void* from, size_t size) = 0;
    // As copy(), with one call of the driver for each element and one wait for all. False, with any
    // part copied, if the driver cannot, or if an element does not lie in one allocation.
    virtual bool copy_rows(std::span<const Rows> /*all*/, Direction /*direction*/) { return false; }
    // Null if the copy is over already. Otherwise call finished() until it gives true.
    virtual Event* start_copy(void* to, const void* from, size_t size, Direction direction) = 0;
    virtual bool finished(Event* event) = 0;

    // Copies overlap other work only if their host memory is pinned for the GPU.
    virtual bool pin(void* address, size_t size) = 0;
    virtual void unpin(void* address) = 0;
};

// For a driver that has blocking copies and nothing more.
class BlockingAccelerator : public Accelerator {
public:
    std::optional<Allocation> allocation_of(const void* /*address*/) override { return {}; }
    std::optional<Dmabuf> export_dmabuf(uintptr_t /*begin*/, size_t /*size*/) override {
        return {};
    }
    std::string pci_folder(int /*gpu*/) override { return {}; }
    Event* start_copy(void* to, const void* from, size_t size, Direction /*direction*/) override {
        copy(to, from, size);
        return nullptr;
    }
    bool finished(Event* /*event*/) override { return true; }
    bool pin(void* /*address*/, size_t /*size*/) override { return false; }
    void unpin(void* /*address*/) override {}
};

}  // namespace openib::gpu
