// Open MPI ignores a parameter that it does not know, so a slip of the finger goes unnoticed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace openib {

// The names that are set in the environment and in `files`, a list as in mca_base_param_files.
std::vector<std::string> names_set_by_user(std::string_view files);

// A notice for each of those names that is meant for openib, is not known, and is close to one that
// is. Others may belong to a component that is not loaded, or to another release.
std::vector<std::string> find_misspellings(const std::vector<std::string>& names,
                                           const std::vector<std::string>& known);

}  // namespace openib
