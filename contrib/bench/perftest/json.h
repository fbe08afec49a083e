#pragma once

#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

std::string to_json(const Setting& setting, const std::vector<Figure>& figures);
std::string to_json(const Setting& setting, const Fabric& fabric);

}  // namespace openib::perftest
