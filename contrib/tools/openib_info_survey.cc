#include <fmt/format.h>
#include <sys/resource.h>

#include "btl_openib/base/report_list.h"
#include "btl_openib/base/text.h"
#include "btl_openib/fabric/address.h"
#include "btl_openib/fabric/backend_choice.h"
#include "btl_openib/fabric/fabric.h"
#include "btl_openib/fabric/gid_table.h"
#include "btl_openib/fabric/locality.h"
#include "contrib/tools/openib_info.h"

namespace openib {
namespace {

// Null if `name` was not left out.
Report reason_for(const Fabric& fabric, const std::string& name) {
    const std::string prefix = printable(name) + ": ";
    for (const std::string& line : fabric.left_out)
        if (line.starts_with(prefix)) return line.substr(prefix.size());
    return nullptr;
}

const char* state_name(ibv_port_state state) {
    constexpr std::array kNames = {"unknown", "down", "initializing", "armed", "active", "active"};
    return state < kNames.size() ? kNames.at(state) : kNames[0];
}

Report describe_addresses(const Port& port, const Port* in_use) {
    Report list = Report::array();
    for (const LocalAddress& local :
         read_addresses(port.device->context.get(), port.number, port.card.link_layer,
                        port.attributes.gid_tbl_len)) {
        const PortAddress& address = local.address;
        list.push_back({
            {"index", local.gid_index},
            {"type", name_of(address.kind)},
            {"address", format_address(address)},
            {"interface",
             local.interface_name.empty() ? Report() : Report(printable(local.interface_name))},
            {"used", in_use && in_use->gid_index(address.gid, address.kind) == local.gid_index},
        });
    }
    return list;
}

Report describe_port(Device& device, uint8_t number, const Fabric& fabric) {
    Port port;
    port.device = &device;
    port.number = number;
    port.refresh({});
    const Port* in_use = nullptr;
    for (const Port& chosen : fabric.ports)
        if (chosen.card.name == port.card.name) in_use = &chosen;

    Report reason = reason_for(fabric, port.card.name);
    if (reason.is_null()) reason = reason_for(fabric, device.name);
    Report pkeys = Report::array();
    for (const uint16_t pkey : port.card.pkeys)
        pkeys.push_back(
            {{"pkey", fmt::format("{:#06x}", pkey)}, {"used", in_use && in_use->pkey_index(pkey)}});
    return {
        {"port", number},
        {"used", in_use != nullptr},
        {"preference", in_use ? Report(in_use->index + 1) : Report()},
        {"reason", reason},
        {"state", state_name(port.attributes.state)},
        {"link_layer", name_of(port.card.link_layer)},
        {"megabits", port.card.megabits},
        {"mtu", mtu_bytes((in_use ? in_use : &port)->card.mtu)},
        {"active_mtu", mtu_bytes(port.card.mtu)},
        {"max_message", port.max_message},
        {"lid", port.card.link_layer == LinkLayer::kInfiniBand ? Report(port.card.lid) : Report()},
        {"gids", describe_addresses(port, in_use)},
        {"pkeys", pkeys},
    };
}

Report describe_limits(const DeviceLimits& limits) {
    return {
        {"queue_pair_depth", limits.max_qp_depth},
        {"completion_queue_depth", limits.max_cq_depth},
        {"shared_receive_depth", limits.max_srq_depth},
        {"inline_bytes", limits.max_inline},
        {"reads_as_initiator", limits.max_reads_as_initiator},
        {"reads_as_target", limits.max_reads_as_target},
        {"atomics", limits.atomics},
        {"datagrams", limits.datagrams},
    };
}

Report describe_device(ibv_device* listed, const Fabric& fabric, const Config& config,
                       Log& warnings) {
    const std::string name = ibv_get_device_name(listed);
    Report report = {
        {"name", printable(name)},  {"used", false},      {"reason", reason_for(fabric, name)},
        {"vendor_id", nullptr},     {"part_id", nullptr}, {"firmware", nullptr},
        {"numa_node", nullptr},     {"limits", nullptr},  {"backend", nullptr},
        {"ports", Report::array()},
    };
    try {
        Device device(listed);
        report["vendor_id"] = fmt::format("{:#06x}", device.attributes.vendor_id);
        report["part_id"] = device.attributes.vendor_part_id;
        report["firmware"] = printable(device.attributes.fw_ver);
        if (const auto node = numa_node_of(device)) report["numa_node"] = *node;
        for (unsigned number = 1; number <= device.attributes.phys_port_cnt; ++number)
            report["ports"].push_back(describe_port(device, static_cast<uint8_t>(number), fabric));

        for (const auto& chosen : fabric.devices) {
            if (chosen->name != name) continue;
            report["used"] = true;
            report["limits"] = describe_limits(chosen->limits);
            const Port& port = *std::ranges::find(fabric.ports, chosen.get(), &Port::device);
            const BackendChoice choice = choose_backend(port, config.queue_pair);
            report["backend"] = name_of(choice.backend);
            for (const std::string& failure : choice.failures) warnings.report("backend", failure);
            return report;
        }
        device.wanted_inline = kDefaultInline;
        probe(device, config);
        report["limits"] = describe_limits(device.limits);
    } catch (const std::system_error& error) {
        if (report["reason"].is_null()) report["reason"] = fmt::format("{}.", error.what());
    }
    return report;
}

Report describe_memlock() {
    rlimit limit{};
    succeeded(getrlimit(RLIMIT_MEMLOCK, &limit), "getrlimit");
    const auto bytes = [](rlim_t value) {
        return value == RLIM_INFINITY ? Report() : Report(value);
    };
    return {{"soft_bytes", bytes(limit.rlim_cur)}, {"hard_bytes", bytes(limit.rlim_max)}};
}

}  // namespace

Report survey_machine(const Config& config) {
    const Report memlock = describe_memlock();
    ReportList warnings;
    const Fabric fabric = open_fabric(config, warnings);

    Report devices = Report::array();
    int count = 0;
    const Handle<ibv_device*, ibv_free_device_list> list(ibv_get_device_list(&count));
    for (ibv_device* listed : std::span(list.get(), list ? count : 0))
        devices.push_back(describe_device(listed, fabric, config, warnings));
    return {{"usable", !fabric.ports.empty()},
            {"devices", devices},
            {"memlock", memlock},
            {"warnings", warnings.texts}};
}

}  // namespace openib
