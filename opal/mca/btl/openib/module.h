// The BTL's one module. An endpoint is the engine's Peer, and a registration handle its Region.
#pragma once

#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib::btl {

inline mca_btl_base_module_t module;
// Set from btl_init to btl_finalize.
inline Runtime* runtime = nullptr;
inline Engine* engine = nullptr;

inline Peer& peer_of(mca_btl_base_endpoint_t* endpoint) {
    return *reinterpret_cast<Peer*>(endpoint);
}
inline mca_btl_base_endpoint_t* endpoint_of(Peer* peer) {
    return reinterpret_cast<mca_btl_base_endpoint_t*>(peer);
}

int progress() noexcept;
void start_deliveries();
// Applies the patches that pml/ob1 needs, until stop_deliveries().
void serve_ob1();
void stop_deliveries();

// Each sets its part of the module's functions.
void add_send_functions();
void add_rdma_functions();
// For a process with a GPU: replaces some of those by ones that ask where a buffer lies.
void add_gpu_functions();

}  // namespace openib::btl
