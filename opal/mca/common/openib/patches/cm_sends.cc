#include "opal/mca/common/openib/patches/cm_sends.h"

#include <mutex>
#include <span>
#include <unordered_map>

#include "opal/mca/common/openib/turn.h"

namespace openib::patches {
namespace {

// They are the same for all of pml/cm's sends.
std::atomic<void (*)(mca_mtl_request_t*)> cm_complete;
std::atomic<ompi_request_free_fn_t> cm_free;
std::atomic<ompi_request_start_fn_t> cm_start;

constinit Turns turns_at_request;

// The datatypes of requests that have been freed, and are still being sent.
std::mutex orphans_mutex;
std::unordered_map<const ompi_request_t*, ompi_datatype_t*> orphans;
std::atomic<size_t> orphan_count{0};

// Each gives the datatype if the request no longer needs it, and otherwise a predefined one.

ompi_datatype_t* take_datatype_at_free(ompi_request_t* request) {
    if (!may_leak_datatype(request)) return MPI_BYTE;
    ompi_datatype_t* type = std::exchange(base_of(request).req_datatype, MPI_BYTE);
    if (base_of(request).req_pml_complete) return type;
    const std::lock_guard hold(orphans_mutex);
    orphans[request] = type;
    orphan_count = orphans.size();
    return MPI_BYTE;
}

ompi_datatype_t* take_datatype_at_completion(const ompi_request_t* request) {
    if (orphan_count == 0) return MPI_BYTE;
    const std::lock_guard hold(orphans_mutex);
    const auto orphan = orphans.extract(request);
    orphan_count = orphans.size();
    return orphan ? orphan.mapped() : MPI_BYTE;
}

// Destroying a datatype runs the application's callbacks, so both do it after their turn.

void complete_in_turn(mca_mtl_request_t* upper) {
    const ompi_request_t* request = upper->ompi_req;
    ompi_datatype_t* type = turns_at_request.run(request, 0, [&] {
        cm_complete.load()(upper);
        return take_datatype_at_completion(request);
    });
    OMPI_DATATYPE_RELEASE(type);
}

int free_in_turn(ompi_request_t** request) {
    ompi_datatype_t* type = nullptr;
    const int status = turns_at_request.run(*request, 0, [&] {
        type = take_datatype_at_free(*request);
        return cm_free.load()(request);
    });
    OMPI_DATATYPE_RELEASE(type);
    return status;
}

int start_after_completion(size_t count, ompi_request_t** requests) {
    for (const ompi_request_t* request : std::span(requests, count))
        turns_at_request.run(request, 0, [] { return true; });
    return cm_start.load()(count, requests);
}

// A request keeps ours while it is on the free list.
template <class Function>
void divert(Function& entry, Function ours, std::atomic<Function>& original) {
    if (entry != ours) original.store(std::exchange(entry, ours), std::memory_order_release);
}

}  // namespace

void guard_cm_send(mca_mtl_request_t& upper) {
    divert(upper.completion_callback, complete_in_turn, cm_complete);
    divert(upper.ompi_req->req_free, free_in_turn, cm_free);
    divert(upper.ompi_req->req_start, start_after_completion, cm_start);
}

}  // namespace openib::patches
