#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "btl_openib/base/config.h"

namespace openib {

using Report = nlohmann::ordered_json;

// Every device and port, with the verdict that a job with these settings would reach.
// Throws Error for malformed settings.
Report survey_machine(const Config& config);

std::string format_report(const Report& report);

}  // namespace openib
