#include <fmt/format.h>

#include "contrib/tools/openib_info.h"

namespace openib {
namespace {

constexpr uint64_t kAmpleMemlock = uint64_t{8} << 20;

std::string plain(const Report& value, const char* if_null = "unknown") {
    if (value.is_null()) return if_null;
    if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
    return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string format_port(const std::string& device, const Report& port) {
    const bool used = port["used"];
    std::string text = fmt::format("  {}:{}  ", device, plain(port["port"]));
    text += used ? fmt::format("used, choice {}\n", plain(port["preference"]))
                 : fmt::format("not used: {}\n", plain(port["reason"]));
    text += fmt::format("    {}, {}, {:g} Gb/s, MTU {}", plain(port["state"]),
                        plain(port["link_layer"]), port["megabits"].get<double>() / 1000,
                        plain(port["mtu"]));
    if (port["mtu"] != port["active_mtu"]) text += fmt::format(" of {}", plain(port["active_mtu"]));
    if (!port["lid"].is_null()) text += fmt::format(", LID {}", plain(port["lid"]));
    text += fmt::format(", largest message {}\n", plain(port["max_message"]));

    const auto mark = [used](const Report& entry) {
        return used && !entry["used"].get<bool>() ? " (not used)" : "";
    };
    for (const Report& gid : port["gids"])
        text += fmt::format("    GID {}: {}, {}{}{}\n", plain(gid["index"]), plain(gid["address"]),
                            plain(gid["type"]),
                            gid["interface"].is_null() ? "" : " on " + plain(gid["interface"]),
                            mark(gid));
    for (const Report& pkey : port["pkeys"])
        text += fmt::format("    pkey {}{}\n", plain(pkey["pkey"]), mark(pkey));
    return text;
}

std::string format_device(const Report& device) {
    const std::string name = plain(device["name"]);
    if (device["ports"].empty())
        return fmt::format("{}  not used: {}\n", name, plain(device["reason"]));

    std::string text = fmt::format("{}  vendor {}, part {}, firmware {}, NUMA node {}\n", name,
                                   plain(device["vendor_id"]), plain(device["part_id"]),
                                   plain(device["firmware"]), plain(device["numa_node"]));
    if (const Report& limits = device["limits"]; !limits.is_null())
        text += fmt::format(
            "  depths: queue pair {}, completion queue {}, shared receive queue {}\n"
            "  inline {} bytes, reads in flight {} out and {} in, atomics {}, datagrams {}\n",
            plain(limits["queue_pair_depth"]), plain(limits["completion_queue_depth"]),
            limits["shared_receive_depth"] == 0 ? "none" : plain(limits["shared_receive_depth"]),
            plain(limits["inline_bytes"]), plain(limits["reads_as_initiator"]),
            plain(limits["reads_as_target"]), plain(limits["atomics"]), plain(limits["datagrams"]));
    if (!device["backend"].is_null())
        text += fmt::format("  back end: {}\n", plain(device["backend"]));
    for (const Report& port : device["ports"]) text += format_port(name, port);
    return text;
}

std::string format_memlock(const Report& memlock) {
    const auto size = [](const Report& bytes) {
        return bytes.is_null() ? "unlimited" : fmt::format("{} KiB", bytes.get<uint64_t>() >> 10);
    };
    const Report& hard = memlock["hard_bytes"];
    std::string text =
        fmt::format("Locked memory: {} (hard limit {})\n", size(memlock["soft_bytes"]), size(hard));
    if (!hard.is_null() && hard.get<uint64_t>() < kAmpleMemlock)
        text +=
            "  Less than 8 MiB may not be enough. Raise memlock in /etc/security/limits.conf, or "
            "set\n  LimitMEMLOCK=infinity in the systemd unit that starts the job.\n";
    return text;
}

std::string format_selection(const Report& report) {
    const Report& selection = report["selection"];
    std::string text = fmt::format("On {}, a plain mpirun would use {}.\n", plain(report["host"]),
                                   plain(selection["description"]));
    if (report["usable"] && !selection["named"] && selection["layer"] != "mtl")
        text +=
            "  For openib, run openib_run, or mpirun --mca btl openib,self,vader after\n"
            "  `module load openib` if it is installed under a prefix of its own.\n";
    return text;
}

}  // namespace

std::string format_report(const Report& report) {
    std::string text;
    for (const Report& device : report["devices"]) text += format_device(device) + "\n";
    if (report["devices"].empty())
        text +=
            "No RDMA device was found. Check that the adapter's driver and ib_uverbs are loaded,\n"
            "that ibverbs-providers is installed and that /dev/infiniband is visible here.\n"
            "Without an adapter, openib_run --soft runs jobs on one machine.\n\n";
    text += format_memlock(report["memlock"]);
    text += fmt::format("Registration cache: {}\n", plain(report["cache"]["description"]));
    text += format_selection(report);
    for (const Report& warning : report["warnings"])
        text += fmt::format("Warning: {}\n", plain(warning));
    return text;
}

}  // namespace openib
