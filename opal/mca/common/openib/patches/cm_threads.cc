#include "opal/mca/common/openib/patches/cm_threads.h"

#include <span>

#include "opal/mca/common/openib/turn.h"

namespace openib::patches {
namespace {

// They are the same for all of pml/cm's sends.
std::atomic<void (*)(mca_mtl_request_t*)> cm_complete;
std::atomic<ompi_request_free_fn_t> cm_free;
std::atomic<ompi_request_start_fn_t> cm_start;

constinit Turns turns_at_request;

void complete_in_turn(mca_mtl_request_t* upper) {
    turns_at_request.run(upper->ompi_req, 0, [&] {
        cm_complete.load()(upper);
        return true;
    });
}

int free_in_turn(ompi_request_t** request) {
    return turns_at_request.run(*request, 0, [&] { return cm_free.load()(request); });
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
