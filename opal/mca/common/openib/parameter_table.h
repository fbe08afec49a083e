// Each parameter's name, help text, default and meaning. Knows nothing of Open MPI.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "opal/mca/common/openib/settings.h"

namespace openib {

struct Reading {
    Settings settings;
    std::vector<std::string> notices;  // about values that were adjusted or cannot be honoured

    // Settled once all parameters have been read.
    unsigned included_carriers = 0;
    unsigned excluded_carriers = 0;
    bool wants_path_record = false;
};

struct Parameter {
    const char* topic;
    std::string framework;  // btl, mtl or osc
    std::string name;
    std::string synonym;
    std::string help;
    std::string initial;
    bool has_effect = true;
    std::function<void(std::string_view value, Reading&)> read;

    std::string full_name() const { return framework + "_openib_" + name; }
};

const std::vector<Parameter>& parameter_table();

// `text_of` gives a parameter's value by its full name, empty if it has none. Throws Error.
Reading read_parameters(const std::function<std::string(const std::string&)>& text_of);

}  // namespace openib
