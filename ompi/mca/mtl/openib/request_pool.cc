#include "ompi/mca/mtl/openib/request_pool.h"

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

PooledRequest& pooled_of(ompi_request_t* request) {
    return *reinterpret_cast<PooledRequest*>(request);
}

void end_pooled(mca_mtl_request_t* upper) noexcept {
    PooledRequest& pooled = pooled_of(upper->ompi_req);
    if (pooled.freed) [[unlikely]]
        return the_mtl().requests.give_back(pooled);
    pooled.over = true;
    ompi_request_complete(&pooled.request, true);
}

int free_pooled(ompi_request_t** handle) noexcept {
    PooledRequest& pooled = pooled_of(std::exchange(*handle, MPI_REQUEST_NULL));
    if (pooled.over) [[likely]] {
        the_mtl().requests.give_back(pooled);
    } else {
        pooled.freed = true;
        pooled.request.req_complete_cb = nullptr;
    }
    return OMPI_SUCCESS;
}

int cancel_pooled(ompi_request_t* request, int flag) noexcept {
    return ompi_mtl->mtl_cancel(ompi_mtl, &pooled_of(request).upper, flag);
}

}  // namespace

void RequestPool::grow() {
    PooledRequest& pooled = all_.emplace_back();
    OBJ_CONSTRUCT(&pooled.request, ompi_request_t);
    pooled.request.req_type = OMPI_REQUEST_PML;
    pooled.request.req_free = free_pooled;
    pooled.request.req_cancel = cancel_pooled;
    pooled.upper = {&pooled.request, end_pooled};
    free_ = &pooled;
}

}  // namespace openib::mtl
