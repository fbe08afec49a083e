#include "ompi/mca/mtl/openib/request_pool.h"

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

// A waiting thread may free it as soon as it is complete, and its callback may too.
template <bool kThreads, class Request>
void end_pooled(mca_mtl_request_t* upper) noexcept {
    PooledRequest& pooled = pooled_of(upper->ompi_req);
    mark_complete(pooled.request);
    the_mtl().requests<kThreads, Request>().let_go(pooled);
}

template <bool kThreads, class Request>
int free_pooled(ompi_request_t** handle) noexcept {
    PooledRequest& pooled = pooled_of(std::exchange(*handle, MPI_REQUEST_NULL));
    pooled.request.req_complete_cb = nullptr;
    if constexpr (kThreads) pooled.request.req_persistent = false;
    the_mtl().requests<kThreads, Request>().let_go(pooled);
    return OMPI_SUCCESS;
}

int cancel_pooled(ompi_request_t* request, int flag) noexcept {
    return ompi_mtl->mtl_cancel(ompi_mtl, &pooled_of(request).upper, flag);
}

}  // namespace

template <bool kThreads, class Request>
void RequestPool<kThreads, Request>::grow() {
    Request& pooled = all_.emplace_back();
    if constexpr (kDerived) OBJ_CONSTRUCT(&pooled.convertor, opal_convertor_t);
    OBJ_CONSTRUCT(&pooled.request, ompi_request_t);
    pooled.request.req_type = OMPI_REQUEST_PML;
    pooled.request.req_free = free_pooled<kThreads, Request>;
    pooled.request.req_cancel = cancel_pooled;
    pooled.upper = {&pooled.request, end_pooled<kThreads, Request>};
    free_ = &pooled;
}

template class RequestPool<false>;
template class RequestPool<true>;
template class RequestPool<false, DerivedRequest>;
template class RequestPool<true, DerivedRequest>;

}  // namespace openib::mtl
