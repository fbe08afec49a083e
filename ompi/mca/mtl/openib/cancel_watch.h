// A receiver that has finalized answers no cancel, so while one is open the sender looks for that.
#pragma once

namespace openib::mtl {

// Under the matching lock, after cancelling a send.
void start_cancel_watch();
void stop_cancel_watch();

}  // namespace openib::mtl
