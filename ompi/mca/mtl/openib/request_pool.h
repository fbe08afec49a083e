// MPI requests of our own, for contiguous data. They need neither a convertor nor the datatype.
#pragma once

#include <array>
#include <deque>

#include "ompi/mca/mtl/openib/operation.h"

namespace openib::mtl {

struct PooledRequest {
    ompi_request_t request;
    mca_mtl_request_t upper;
    alignas(match::Send) std::array<std::byte, kRequestSize> ours;
    PooledRequest* next_free;
    bool over;   // the protocol has done with it
    bool freed;  // the application has
};

// Only for a process without MPI_THREAD_MULTIPLE. A request comes back by its req_free.
class RequestPool {
public:
    [[gnu::always_inline]] PooledRequest& take(ompi_communicator_t* communicator) {
        if (!free_) [[unlikely]]
            grow();
        PooledRequest& taken = *std::exchange(free_, free_->next_free);
        OBJ_RETAIN(communicator);
        taken.request.req_mpi_object.comm = communicator;
        taken.request.req_complete = REQUEST_PENDING;
        taken.request.req_state = OMPI_REQUEST_ACTIVE;
        taken.request.req_status.MPI_ERROR = MPI_SUCCESS;
        taken.request.req_status._cancelled = 0;
        taken.over = taken.freed = false;
        return taken;
    }

    // It must be over.
    [[gnu::always_inline]] void give_back(PooledRequest& pooled) {
        OMPI_REQUEST_FINI(&pooled.request);
        ompi_communicator_t* communicator = pooled.request.req_mpi_object.comm;
        // A later session can bring threads. They take no requests, so none need come back.
        if (!opal_using_threads()) [[likely]]
            pooled.next_free = std::exchange(free_, &pooled);
        OBJ_RELEASE(communicator);
    }

private:
    void grow();

    PooledRequest* free_ = nullptr;
    std::deque<PooledRequest> all_;
};

}  // namespace openib::mtl
