// What a job would be given from the environment and from Open MPI's parameter files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "opal/mca/common/openib/choice.h"

namespace openib {

struct McaSettings {
    std::map<std::string, std::string> values;  // by full name
    std::vector<std::string> misspellings;
    int leave_pinned = -1;  // mpi_leave_pinned
    Choice choice;
};

McaSettings read_mca_settings();

}  // namespace openib
