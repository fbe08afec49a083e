// Tells the user when a small send keeps waiting because this process's budget is used up.
#pragma once

namespace openib::mtl {

// The watch runs from Open MPI's progress loop, and only once it has been started.
void start_budget_watch();
void stop_budget_watch();

}  // namespace openib::mtl
