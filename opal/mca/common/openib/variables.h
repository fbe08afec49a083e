// Our parameters and Open MPI's selection, among Open MPI's variables: for a job, and for
// openib_info. Open MPI's own code decides which file, variable or flag wins.
#pragma once

#include <string>
#include <vector>

#include "opal/mca/common/openib/choice.h"
#include "opal/mca/common/openib/parameter_table.h"

namespace openib {

// Does nothing if it is there already. It outlives the close of every component.
void register_variable(const Parameter& parameter);

// Empty if there is no such variable, or it is not text.
std::string variable_text(const std::string& full_name);

// A notice for each name that the user has set, and that looks like a slip for one of ours.
std::vector<std::string> misspelt_variables();

// It may be called before Open MPI has opened the three frameworks. Our parameters must have been
// registered.
Selection read_selection(bool ulfm);

}  // namespace openib
