#include "ompi/mca/osc/openib/progress.h"

#include <fmt/format.h>

#include <mutex>

#include "opal/mca/common/openib/completion.h"

namespace openib::osc {
namespace {

struct Shared {
    Runtime& runtime;
    window::Dispatcher dispatcher;
};

std::mutex life_mutex;
unsigned open_windows = 0;
Shared* shared = nullptr;

// Recursive, because a request's completion can call the program, and it MPI.
std::recursive_mutex requests_mutex;
std::vector<Module*> with_requests;
std::atomic<bool> any_requests{false};

void refuse_sender(ProcessName sender) {
    shared->runtime.log.print(
        fmt::format("rank {} sent a message that a window cannot read. Check that every host has "
                    "the same version of openib, and that the program does not overwrite memory",
                    sender.rank));
    Runtime::abort_job();
}

void let_go(WindowRequest& request) {
    if (--request.holders == 0) Progress::discard(request);
}

void complete_request(WindowRequest& request) {
    request.mpi.req_status.MPI_ERROR = ompi_errcode_get_mpi_code(to_mpi(request.ours.status));
    mark_complete(request.mpi);
    let_go(request);
}

int free_request(ompi_request_t** handle) noexcept {
    let_go(*reinterpret_cast<WindowRequest*>(std::exchange(*handle, MPI_REQUEST_NULL)));
    return OMPI_SUCCESS;
}

// Replies can arrive on the background thread, which must not touch an MPI request.
int complete_finished(Module& module) {
    int events = 0;
    for (; window::Request* finished = module.window->take_finished(); ++events) {
        --module.open_requests;
        complete_request(*reinterpret_cast<WindowRequest*>(reinterpret_cast<std::byte*>(finished) -
                                                           offsetof(WindowRequest, ours)));
    }
    return events;
}

[[gnu::noinline]] int progress_requests() {
    const std::unique_lock hold(requests_mutex, std::try_to_lock);
    if (!hold || with_requests.empty()) return 0;
    int events = shared->runtime.engine().poll();
    for (size_t index = 0; index < with_requests.size(); ++index)
        events += complete_finished(*with_requests[index]);
    std::erase_if(with_requests, [](const Module* module) { return module->open_requests == 0; });
    any_requests = !with_requests.empty();
    return events;
}

// With threads, a call can still arrive after the last window has gone; no lock is deferred then.
int progress_windows() noexcept {
    if (!calls_can_overlap() && shared && shared->dispatcher.deferred_lock.target) [[unlikely]]
        shared->dispatcher.deferred_lock.epochs->advance_deferred_lock();
    return any_requests.load(std::memory_order_relaxed) ? progress_requests() : 0;
}

}  // namespace

Runtime& Progress::join() {
    const std::lock_guard hold(life_mutex);
    if (open_windows++ == 0) {
        Runtime& runtime = *Runtime::acquire();
        index_predefined_handles();
        shared = new Shared{runtime, {runtime.engine(), refuse_sender}};
        opal_progress_register(progress_windows);
    }
    return shared->runtime;
}

void Progress::leave() {
    const std::lock_guard hold(life_mutex);
    if (--open_windows != 0) return;
    opal_progress_unregister(progress_windows);
    delete shared;
    shared = nullptr;
    Runtime::release();
}

window::Dispatcher& Progress::dispatcher() { return shared->dispatcher; }

WindowRequest& Progress::new_request(Module& module) {
    auto& request = *new WindowRequest;
    OBJ_CONSTRUCT(&request.mpi, ompi_request_t);
    OMPI_REQUEST_INIT(&request.mpi, false);
    request.mpi.req_type = OMPI_REQUEST_WIN;
    request.mpi.req_state = OMPI_REQUEST_ACTIVE;
    request.mpi.req_mpi_object.win = module.handle;
    request.mpi.req_status = ompi_request_empty.req_status;
    request.mpi.req_free = free_request;
    request.mpi.req_cancel = [](ompi_request_t*, int) { return int{MPI_ERR_REQUEST}; };
    return request;
}

// Another thread may have completed the request already, so the count can pass through -1.
void Progress::launch(Module& module, WindowRequest& request, bool pending) {
    if (!pending) return complete_request(request);
    const std::lock_guard hold(requests_mutex);
    ++module.open_requests;
    if (std::ranges::find(with_requests, &module) == with_requests.end())
        with_requests.push_back(&module);
    any_requests = true;
}

void Progress::discard(WindowRequest& request) {
    OMPI_REQUEST_FINI(&request.mpi);
    OBJ_DESTRUCT(&request.mpi);
    delete &request;
}

void Progress::complete_requests(Module& module) {
    const std::lock_guard hold(requests_mutex);
    complete_finished(module);
    std::erase(with_requests, &module);
}

}  // namespace openib::osc
