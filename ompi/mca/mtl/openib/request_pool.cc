#include "ompi/mca/mtl/openib/request_pool.h"

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

// A waiting thread may free it as soon as it is complete, and its callback may too.
template <bool kThreads>
void end_pooled(mca_mtl_request_t* upper) noexcept {
    PooledRequest& pooled = pooled_of(upper->ompi_req);
    mark_complete(pooled.request);
    the_mtl().requests<kThreads>().let_go(pooled);
}

template <bool kThreads>
int free_pooled(ompi_request_t** handle) noexcept {
    PooledRequest& pooled = pooled_of(std::exchange(*handle, MPI_REQUEST_NULL));
    pooled.request.req_complete_cb = nullptr;
    if constexpr (kThreads) pooled.request.req_persistent = false;
    the_mtl().requests<kThreads>().let_go(pooled);
    return OMPI_SUCCESS;
}

int cancel_pooled(ompi_request_t* request, int flag) noexcept {
    return ompi_mtl->mtl_cancel(ompi_mtl, &pooled_of(request).upper, flag);
}

}  // namespace

template <bool kThreads>
void RequestPool<kThreads>::grow() {
    PooledRequest& pooled = all_.emplace_back();
    OBJ_CONSTRUCT(&pooled.request, ompi_request_t);
    pooled.request.req_type = OMPI_REQUEST_PML;
    pooled.request.req_free = free_pooled<kThreads>;
    pooled.request.req_cancel = cancel_pooled;
    pooled.upper = {&pooled.request, end_pooled<kThreads>};
    free_ = &pooled;
}

template class RequestPool<false>;
template class RequestPool<true>;

}  // namespace openib::mtl
