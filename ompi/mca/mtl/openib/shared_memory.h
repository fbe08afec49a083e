// Endpoints to the other ranks of this job on this host, through Open MPI's shared-memory BTL.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "btl_openib/match/endpoint.h"
#include "opal/mca/common/openib/convertor.h"
#include "opal/mca/common/openib/patches/shared_memory_btl.h"

namespace openib::mtl {

class Mtl;

using match::NamedEndpoint;

class SharedMemory {
public:
    explicit SharedMemory(Mtl& mtl);
    SharedMemory(const SharedMemory&) = delete;
    SharedMemory& operator=(const SharedMemory&) = delete;
    ~SharedMemory();

    // For the first add_procs, which holds all ranks of this host. Without that BTL there are no
    // endpoints.
    void open(std::span<ompi_proc_t*> processes);
    void close(std::span<ompi_proc_t*> processes) { btl_.close(processes); }

    // Null if there is none.
    match::Endpoint* endpoint_to(ProcessName process) const;

    // Sends what the BTL had no room for, and takes back its fragments after a burst. Call it
    // without the protocol's lock.
    bool has_backlog() const { return has_backlog_.load(std::memory_order_relaxed); }
    int retry();

private:
    class Neighbour;

    opal_convertor_t* convertor_of(ByteView bytes);
    static void on_message(uint8_t opcode, ByteView bytes) noexcept;
    static void on_returned(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* endpoint,
                            mca_btl_base_descriptor_t* fragment, int status) noexcept;

    std::atomic<bool> has_backlog_{false};
    Mtl& mtl_;
    patches::SharedMemoryBtl btl_;
    uint16_t own_place_ = 0;
    std::vector<std::unique_ptr<Neighbour>> neighbours_;  // in order of rank; null for this one
    // Under the protocol's lock.
    unsigned posted_ = 0;  // messages since the last retry()
    Bytes staging_;
    std::optional<LocalConvertor> convertor_;
};

}  // namespace openib::mtl
