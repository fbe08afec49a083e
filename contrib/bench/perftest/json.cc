#include "contrib/bench/perftest/json.h"

#include <nlohmann/json.hpp>

namespace openib::perftest {
namespace {

using nlohmann::json;

json describe(const Setting& setting) {
    return {
        {"mpi", setting.mpi}, {"ranks", setting.ranks}, {"engine_loaded", setting.engine_loaded}};
}

// A host name need not be UTF-8.
std::string dump(const json& report) {
    return report.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

std::string to_json(const Setting& setting, const std::vector<Figure>& figures) {
    json report = describe(setting);
    report["hosts"] = json::array({setting.first_host, setting.last_host});
    report["figures"] = json::array();
    for (const Figure& figure : figures) {
        report["figures"].push_back({{"name", figure.quantity->name},
                                     {figure.quantity->parameter, figure.parameter},
                                     {"value", figure.value},
                                     {"unit", figure.quantity->unit}});
    }
    return dump(report);
}

std::string to_json(const Setting& setting, const Fabric& fabric) {
    json report = describe(setting);
    report["hosts"] = fabric.ends;
    report["typical"] = {{"latency_us", fabric.typical_latency},
                         {"bandwidth_mb_s", fabric.typical_bandwidth}};
    report["links"] = json::array();
    for (const Link& link : fabric.links) {
        report["links"].push_back(
            {{"hosts", json::array({fabric.ends[link.first], fabric.ends[link.second]})},
             {"latency_us", link.latency},
             {"bandwidth_mb_s", link.bandwidth},
             {"slow", link.slow}});
    }
    return dump(report);
}

}  // namespace openib::perftest
