#include "contrib/bench/perftest/json.h"

#include <nlohmann/json.hpp>

#include "contrib/bench/perftest/rails.h"

namespace openib::perftest {
namespace {

using nlohmann::json;

json describe(const Setting& setting) {
    return {
        {"mpi", setting.mpi}, {"ranks", setting.ranks}, {"engine_loaded", setting.engine_loaded}};
}

json describe_rails(const Fabric& fabric, const Link& link) {
    constexpr std::array kStates = {"sound", "slow", "dead"};
    json rails = json::array();
    for (const Rail& rail : link.rails()) {
        rails.push_back(
            {{"ports", json::array({fabric.ends[link.first].ports[rail.first_port].name,
                                    fabric.ends[link.second].ports[rail.second_port].name})},
             {"state", kStates.at(rail.state)},
             {"bandwidth_mb_s", rail.share * link.bandwidth}});
    }
    return rails;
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
    report["healthy"] = is_healthy(fabric);
    report["hosts_short_of_ports"] = json::array();
    const int usual = usual_port_count(fabric);
    for (const End& end : fabric.ends) {
        report["hosts"].push_back(end.name);
        if (end.active_ports() < usual) report["hosts_short_of_ports"].push_back(end.name);
    }
    report["bad_ports"] = json::array();
    for (const auto& [end, port] : find_bad_ports(fabric)) {
        report["bad_ports"].push_back(
            {{"host", fabric.ends[end].name}, {"port", fabric.ends[end].ports[port].name}});
    }
    report["typical"] = {{"latency_us", fabric.typical_latency},
                         {"bandwidth_mb_s", fabric.typical_bandwidth}};
    report["links"] = json::array();
    for (const Link& link : fabric.links) {
        report["links"].push_back(
            {{"hosts", json::array({fabric.ends[link.first].name, fabric.ends[link.second].name})},
             {"transport", fabric.transport_of(link)},
             {"rails", describe_rails(fabric, link)},
             {"latency_us", link.latency},
             {"bandwidth_mb_s", link.bandwidth},
             {"slow", link.slow}});
    }
    return dump(report);
}

}  // namespace openib::perftest
