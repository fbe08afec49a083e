#include "contrib/bench/perftest/json.h"

#include <nlohmann/json.hpp>

#include "contrib/bench/perftest/rails.h"

namespace openib::perftest {
namespace {

using nlohmann::json;

json describe(const Setting& setting) {
    return {{"mpi", setting.mpi},
            {"ranks", setting.ranks},
            {"engine_loaded", setting.engine_loaded},
            {"transport", transport_as<json>(setting.transport)}};
}

json describe_rails(const Fabric& fabric, const Link& link) {
    constexpr std::array kStates = {"sound", "slow", "dead"};
    json rails = json::array();
    for (const Rail& rail : link.rails()) {
        rails.push_back(
            {{"ports", json::array({fabric.ends[link.first].ports[rail.first_port].name,
                                    fabric.ends[link.second].ports[rail.second_port].name})},
             {"state", kStates.at(rail.state)},
             {"bandwidth_mb_s", rail.bandwidth}});
    }
    return rails;
}

// Null if it was not measured.
json figure_or_null(double value) { return value == 0 ? json() : json(value); }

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
    return report.dump();
}

std::string to_json(const Setting& setting, const Fabric& fabric) {
    json report = describe(setting);
    report["healthy"] = is_healthy(fabric);
    report["hosts_short_of_ports"] = json::array();
    const int usual = usual_port_count(fabric);
    for (const End& end : fabric.ends) {
        report["hosts"].push_back(end.name);
        if (end.active_ports() < usual || lacks_any_port(end, usual))
            report["hosts_short_of_ports"].push_back(end.name);
    }
    report["bad_ports"] = json::array();
    for (const auto& [end, port] : find_bad_ports(fabric)) {
        report["bad_ports"].push_back(
            {{"host", fabric.ends[end].name}, {"port", fabric.ends[end].ports[port].name}});
    }
    report["typical"] = {{"latency_us", figure_or_null(fabric.typical_latency)},
                         {"bandwidth_mb_s", figure_or_null(fabric.typical_bandwidth)}};
    constexpr std::array kPaths = {"works", "none", "silent"};
    report["links"] = json::array();
    for (const Link& link : fabric.links) {
        report["links"].push_back(
            {{"hosts", json::array({fabric.ends[link.first].name, fabric.ends[link.second].name})},
             {"transport", fabric.transport_of(link)},
             {"path", kPaths.at(size_t(link.path))},
             {"rails", describe_rails(fabric, link)},
             {"latency_us", figure_or_null(link.latency)},
             {"bandwidth_mb_s", figure_or_null(link.bandwidth)},
             {"slow", link.slow}});
    }
    return report.dump();
}

}  // namespace openib::perftest
