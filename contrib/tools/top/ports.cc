#include "contrib/tools/top/ports.h"

#include <fstream>

#include "btl_openib/base/text.h"
#include "contrib/tools/top/files.h"

namespace openib::top {
namespace {

// Drivers name their counters as they like. These words mark those that a healthy port leaves at 0.
constexpr std::array kTroubleWords = {"err",   "discard", "drop",    "downed",    "timeout",
                                      "retry", "retrans", "out_of_", "duplicate", "nak"};

std::string first_line(const std::filesystem::path& path) {
    std::string line;
    std::ifstream file(path);
    std::getline(file, line);
    return line;
}

Json read_errors(const std::filesystem::path& port) {
    Json errors = Json::object();
    for (const char* folder : {"counters", "hw_counters"}) {
        for (const auto& file : list_folder(port / folder)) {
            const std::string name = to_lower(file.filename().string());
            const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
            if (std::ranges::none_of(kTroubleWords, has)) continue;
            if (const auto count = parse_decimal(first_line(file)))
                errors[printable(file.filename().string())] = *count;
        }
    }
    return errors;
}

// The specification counts data in words of four bytes.
Json read_bytes(const std::filesystem::path& file) {
    const auto words = parse_decimal(first_line(file));
    return words ? Json(*words * 4) : Json();
}

Json read_port(const std::filesystem::path& device, const std::filesystem::path& port) {
    const std::string state = first_line(port / "state");  // "4: ACTIVE"
    return {
        {"name", printable(device.filename().string() + ":" + port.filename().string())},
        {"state", printable(to_lower(trim(state.substr(state.find(':') + 1))))},
        {"gigabits", std::strtod(first_line(port / "rate").c_str(), nullptr)},
        {"sent_bytes", read_bytes(port / "counters/port_xmit_data")},
        {"received_bytes", read_bytes(port / "counters/port_rcv_data")},
        {"errors", read_errors(port)},
    };
}

}  // namespace

Json read_ports() {
    const char* sysfs = secure_getenv("SYSFS_PATH");  // as libibverbs does
    Json ports = Json::array();
    for (const auto& device :
         list_folder(std::filesystem::path(sysfs ? sysfs : "/sys") / "class/infiniband")) {
        for (const auto& port : list_folder(device / "ports"))
            ports.push_back(read_port(device, port));
    }
    return ports;
}

}  // namespace openib::top
