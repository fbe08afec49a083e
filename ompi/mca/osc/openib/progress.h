// What the process's windows share while there are any: the engine's handler, a place in
// opal_progress, and the MPI requests that wait for it.
#pragma once

#include "ompi/mca/osc/openib/module.h"

namespace openib::osc {

struct WindowRequest {
    ompi_request_t mpi;
    window::Request ours;
    // MPI_Request_free and the operation's end, in either order.
    std::atomic<int> holders{2};
};

// Thread safe.
class Progress {
public:
    // For each window. The engine must be running.
    static Runtime& join();
    static void leave();
    static window::Dispatcher& dispatcher();

    // Pass it to launch() or to discard().
    static WindowRequest& new_request(Module& module);
    static void launch(Module& module, WindowRequest& request, bool pending);
    static void discard(WindowRequest& request);
    // For a window whose operations have all ended.
    static void complete_requests(Module& module);
};

}  // namespace openib::osc
