#include "contrib/softhca/connectx/sysfs.h"

#include <fmt/core.h>
#include <net/if.h>

#include <charconv>
#include <span>

#include "contrib/softhca/text.h"

namespace softhca::connectx {
namespace {

constexpr std::string_view kDeviceClass = "/sys/class/infiniband";
constexpr std::string_view kFilePrefix = "uverbs";

using Words = std::span<const std::string>;

size_t index_below(std::string_view digits, size_t bound) {
    size_t index = 0;
    const auto [rest, error] = std::from_chars(digits.begin(), digits.end(), index);
    require(error == std::errc() && rest == digits.end() && index < bound, ENOENT);
    return index;
}

// As in "fe80:0000:0000:0001".
std::string in_groups(std::span<const std::byte> bytes) {
    std::string text;
    for (size_t i = 0; i < bytes.size(); ++i) {
        text += fmt::format("{}{:02x}", i != 0 && i % 2 == 0 ? ":" : "",
                            std::to_integer<int>(bytes[i]));
    }
    return text;
}

std::string read_port_file(const DeviceProfile& device, const Port& port, Words path) {
    if (path.size() == 2 && path[0] == "pkeys") {
        count(process().device_counters[device.name], Counter::kPkeyQueries);
        return fmt::format("{:#06x}", port.pkey(index_below(path[1], port.attr.pkey_tbl_len)));
    }
    require(path.size() >= 2, ENOENT);
    const Gid* gid = port.gid(index_below(path.back(), port.attr.gid_tbl_len));
    if (path.size() == 2 && path[0] == "gids") {
        const ibv_gid value = gid == nullptr ? ibv_gid{} : gid->value;
        return in_groups(std::as_bytes(std::span(value.raw)));
    }
    require(path.size() == 3 && path[0] == "gid_attrs" && gid != nullptr, ENOENT);
    if (path[1] == "types") return gid->type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1";
    std::array<char, IF_NAMESIZE> name{};
    require(path[1] == "ndevs" && if_indextoname(gid->ifindex, name.data()) != nullptr, ENOENT);
    return name.data();
}

// A ConnectX-6. By these libibverbs chooses its provider, and UCX its transports.
std::optional<std::string> read_pci_file(Words path) {
    if (path.empty()) return std::nullopt;
    require(path.size() == 1, ENOENT);
    if (path[0] == "vendor") return "0x15b3";
    if (path[0] == "device") return "0x101b";
    require(path[0] == "modalias", ENOENT);
    return "pci:v000015B3d0000101Bsv000015B3sd00000000bc02sc07i00";
}

std::optional<std::string> read_device_file(Words path) {
    const std::lock_guard guard(process().mutex);
    process().current_devices();
    const std::list<Device>& devices = process().every_device;
    const auto newest = std::find_if(devices.rbegin(), devices.rend(), [&](const Device& device) {
        return device.profile.name == path[0];
    });
    require(newest != devices.rend(), ENOENT);
    const DeviceProfile& device = newest->profile;
    if (path.size() == 1) return std::nullopt;
    if (path.size() == 2 && path[1] == "node_type") return "1: CA";
    if (path.size() == 2 && path[1] == "node_guid")
        return in_groups(std::as_bytes(std::span(&device.attr.node_guid, 1)));
    if (path[1] == "device") return read_pci_file(path.subspan(2));
    require(path.size() > 3 && path[1] == "ports" && path[2] != "0", ENOENT);
    const size_t number = index_below(path[2], device.ports.size() + 1);
    return read_port_file(device, device.ports.at(number - 1), path.subspan(3));
}

std::optional<std::string> read_verbs_file(Words path) {
    if (path.size() == 1 && path[0] == "abi_version") return "6";
    const Device& device = device_of_file(path[0]);
    if (path.size() == 1) return std::nullopt;
    if (path.size() == 2 && path[1] == "ibdev") return device.profile.name;
    if (path.size() == 2 && path[1] == "abi_version") return "1";
    // With no device number, libibverbs accepts any character device.
    require(path.size() == 2 && path[1] == "dev", ENOENT);
    return "0:0";
}

}  // namespace

bool is_pretend_path(const char* path) {
    if (path == nullptr) return false;
    const std::string_view text(path);
    return text.starts_with(kDeviceClass) || text.starts_with(kDeviceFolder);
}

// Each profile that is loaded gets new numbers, so libibverbs sees its devices as new.
std::vector<std::string> device_file_names() {
    const std::lock_guard guard(process().mutex);
    const std::vector<Device*>& devices = process().current_devices();
    const size_t first = process().every_device.size() - devices.size();
    std::vector<std::string> names;
    for (const Device* device : devices) {
        if (device->profile.transport == Transport::kIwarp) continue;
        names.push_back(fmt::format("{}{}", kFilePrefix, first + device->index));
    }
    return names;
}

const Device& device_of_file(std::string_view name) {
    require(name.starts_with(kFilePrefix), ENOENT);
    const std::lock_guard guard(process().mutex);
    const std::list<Device>& devices = process().every_device;
    return *std::next(devices.begin(), static_cast<ptrdiff_t>(index_below(
                                           name.substr(kFilePrefix.size()), devices.size())));
}

std::string follow_links(std::string_view path) {
    const std::vector<std::string> words = split(path, "/");
    if (words.size() != 4 || words[2] != "infiniband") return std::string(path);
    return fmt::format("{0}/{1}/device/infiniband/{1}", kDeviceClass, words[3]);
}

std::optional<std::string> read_sysfs(std::string_view path) {
    const std::vector<std::string> words = split(path, "/");
    const bool verbs = words.at(2) == "infiniband_verbs";
    require(verbs || words[2] == "infiniband", ENOENT);
    const Words rest = Words(words).subspan(3);
    if (rest.empty()) return std::nullopt;
    return verbs ? read_verbs_file(rest) : read_device_file(rest);
}

}  // namespace softhca::connectx
