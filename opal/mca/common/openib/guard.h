// The plug-in is compiled against Open MPI's internal structures, whose layout depends on the
// release and on configure options. The guard compares them with the running Open MPI's.
#pragma once

#include <optional>
#include <string>

namespace openib {

// False in a tool that opens components without the MPI library, such as orte-info.
bool process_has_mpi();

// Needs process_has_mpi(). Nothing if the running Open MPI fits; otherwise "was built for ..., but
// ...". It touches no structure that could differ.
std::optional<std::string> find_mismatch();

}  // namespace openib
