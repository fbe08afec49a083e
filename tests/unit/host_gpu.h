// A GPU whose memory is the host's, for tests to derive from.
#pragma once

#include <cstring>

#include "btl_openib/gpu/accelerator.h"

namespace openib::gpu {

struct HostGpu : Accelerator {
    bool holds(const void* /*address*/) override { return true; }
    std::optional<Allocation> allocation_of(const void* /*address*/) override { return {}; }
    std::optional<Dmabuf> export_dmabuf(uintptr_t /*begin*/, size_t /*size*/) override {
        return {};
    }
    std::string pci_folder(int /*gpu*/) override { return {}; }
    void copy(void* to, const void* from, size_t size) override { std::memcpy(to, from, size); }
    Event* start_copy(void* to, const void* from, size_t size, Direction /*direction*/) override {
        copy(to, from, size);
        return nullptr;
    }
    bool finished(Event* /*event*/) override { return true; }
    bool pin(void* /*address*/, size_t /*size*/) override { return false; }
    void unpin(void* /*address*/) override {}
};

}  // namespace openib::gpu
