#include "btl_openib/fabric/fabric.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include <algorithm>
#include <tuple>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"
#include "btl_openib/fabric/device_files.h"
#include "btl_openib/fabric/filters.h"
#include "btl_openib/fabric/locality.h"

namespace openib {
namespace {

// Without this, older kernels let a fork take registered pages from under the adapter.
void prepare_for_fork(int fork_support) {
    if (fork_support == 0 || ibv_is_fork_initialized() != IBV_FORK_DISABLED) return;
    const int failure = ibv_fork_init();
    if (failure != 0 && fork_support > 0)
        throw Error(
            fmt::format("btl_openib_want_fork_support is 1, but ibv_fork_init failed: {}. Set "
                        "RDMAV_FORK_SAFE=1 in the job's environment, or the parameter to -1.",
                        std::generic_category().message(failure)));
}

std::string remedy_for(int code) {
    if (code == EACCES || code == EPERM || code == ENOENT || code == ENODEV)
        return "Give this user, and any container, access to /dev/infiniband.";
    rlimit memlock{};
    if (code == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &memlock) == 0 &&
        memlock.rlim_cur != RLIM_INFINITY)
        return fmt::format(
            "The locked-memory limit is {} KiB: raise it with ulimit -l, or "
            "with LimitMEMLOCK=infinity in the systemd unit that starts the job.",
            memlock.rlim_cur >> 10);
    if (code == ENOMEM)
        return "The adapter may have no queue pairs left, which all processes of the host share.";
    return "Look for the driver's messages in dmesg.";
}

std::string why_inactive(const Port& port) {
    const ibv_port_state state = port.attributes.state;
    if (state == IBV_PORT_NOP)
        return "it cannot be queried. Look for the driver's messages in dmesg.";
    if (state == IBV_PORT_DOWN)
        return "the link is down. Check the cable, and that its interface is up.";
    return "the link is up but not active. Check that a subnet manager is running.";
}

class Survey {
public:
    Survey(const Config& config, Log& log)
        : config_(config),
          wanted_(config.fabric),
          log_(log),
          port_filter_(wanted_),
          address_filter_(wanted_),
          sections_(read_device_files(wanted_.device_param_files, log)) {}

    Fabric run() {
        // Null means a kernel without RDMA support, which is no different from having no device.
        int count = 0;
        const Handle<ibv_device*, ibv_free_device_list> list(ibv_get_device_list(&count));
        if (list && count > 0) {
            prepare_for_fork(wanted_.fork_support);
            for (ibv_device* device : std::span(list.get(), count)) consider(device);
            take_best_ports();
            keep_dormant_ports();
            report_settings_without_match();
        }
        apply_device_files();
        return std::move(fabric_);
    }

private:
    struct Adapter {
        std::unique_ptr<Device> device;
        std::vector<Port> ports;
        std::vector<Port> dormant_ports;
    };

    void leave_out(std::string_view name, std::string_view why) {
        fabric_.left_out.push_back(printable(fmt::format("{}: {}", name, why)));
    }

    DeviceSettings settings_of(const Device& device) const {
        return settings_for(sections_, device.attributes.vendor_id,
                            device.attributes.vendor_part_id);
    }

    std::string why_unwanted(const ibv_device& device, const std::string& name) {
        const bool iwarp = device.transport_type == IBV_TRANSPORT_IWARP;
        if (!port_filter_.allows_device(name))
            return fmt::format("left out by {}.", port_filter_.parameter());
        if (!iwarp && device.transport_type != IBV_TRANSPORT_IB)
            return "it is not an InfiniBand, RoCE or iWARP device. Use another transport.";
        if (wanted_.device_type == (iwarp ? DeviceType::kInfiniBand : DeviceType::kIwarp))
            return "left out by btl_openib_device_type.";
        return {};
    }

    void consider(ibv_device* listed) {
        const std::string name = ibv_get_device_name(listed);
        names_.push_back(name);
        if (const std::string why = why_unwanted(*listed, name); !why.empty()) {
            port_filter_.assume_ports_exist(name);
            return leave_out(name, why);
        }
        try {
            open(listed);
        } catch (const std::system_error& error) {
            port_filter_.assume_ports_exist(name);
            const bool lacks_rc = error.code().value() == EOPNOTSUPP;
            fabric_.faulty |= !lacks_rc;
            leave_out(name, fmt::format("{}. {}", error.what(),
                                        lacks_rc ? "Use another transport for this device."
                                                 : remedy_for(error.code().value())));
        }
    }

    void open(ibv_device* listed) {
        Adapter adapter{std::make_unique<Device>(listed), {}, {}};
        Device& device = *adapter.device;
        const DeviceSettings settings = settings_of(device);
        if (settings.ignore.value_or(false)) {
            port_filter_.assume_ports_exist(device.name);
            return leave_out(device.name, "left out by ignore_device in a device file.");
        }
        for (unsigned number = 1; number <= device.attributes.phys_port_cnt; ++number) {
            Port port;
            port.device = &device;
            port.number = static_cast<uint8_t>(number);
            port.mtu_cap_bytes =
                wanted_.mtu_bytes != 0 ? wanted_.mtu_bytes : settings.mtu_bytes.value_or(0);
            port.refresh(wanted_);
            const std::string why = why_unusable(port);
            if (why.empty()) {
                adapter.ports.push_back(std::move(port));
                continue;
            }
            leave_out(port.card.name, why);
            if (may_come_up(port)) adapter.dormant_ports.push_back(std::move(port));
        }
        if (adapter.ports.empty() && adapter.dormant_ports.empty()) return;
        device.wanted_inline =
            config_.queue_pair.max_inline.value_or(settings.max_inline.value_or(kDefaultInline));
        if (!adapter.ports.empty()) probe(device, config_);
        adapters_.push_back(std::move(adapter));
    }

    bool may_come_up(const Port& port) {
        return !port.active && port.attributes.state != IBV_PORT_NOP &&
               port_filter_.allows_port(port.device->name, port.number) &&
               (wanted_.allow_ib || port.card.link_layer != LinkLayer::kInfiniBand);
    }

    std::string why_unusable(const Port& port) {
        if (!port_filter_.allows_port(port.device->name, port.number))
            return fmt::format("left out by {}.", port_filter_.parameter());
        if (!port.active) return why_inactive(port);
        if (port.card.link_layer == LinkLayer::kInfiniBand && !wanted_.allow_ib)
            return "left out because btl_openib_allow_ib is 0.";
        if (std::string why = why_no_address(port); !why.empty()) return why;
        if (port.device->iwarp &&
            std::ranges::all_of(port.card.addresses, is_link_local, &PortAddress::gid))
            return "it has only a link-local address, over which iWARP cannot connect. Give its "
                   "network interface an IP address.";
        if (!port.card.pkeys.empty()) return {};
        if (partition_of(wanted_.pkey) == 0)
            return "it is in no partition. Check the subnet manager's partitions.";
        return note_unmet(
            port, fmt::format("it is not in the partition {:#06x} that btl_openib_pkey names.",
                              partition_of(wanted_.pkey)));
    }

    std::string why_no_address(const Port& port) {
        const bool has_gid_setting = !bare_value(wanted_.gid).empty();
        if (!port.card.addresses.empty() && address_filter_.unmatched().empty()) return {};
        const auto held = read_addresses(port.device->context.get(), port.number,
                                         port.card.link_layer, port.attributes.gid_tbl_len);
        if (held.empty()) return "it has no address. Give its network interface an IP address.";
        if (!address_filter_.choose(held).empty() && !port.card.addresses.empty()) return {};
        if (!has_gid_setting) return fmt::format("left out by {}.", address_filter_.parameter());
        return note_unmet(port,
                          fmt::format("none of its allowed addresses fits btl_openib_gid_index {}.",
                                      quote(wanted_.gid)));
    }

    std::string note_unmet(const Port& port, std::string why) {
        unmet_.push_back(fmt::format("{}: {}", port.card.name, why));
        return why;
    }

    void take_best_ports() {
        std::vector<std::optional<unsigned>> nodes(adapters_.size());
        if (adapters_.size() > 1 && !wanted_.ignore_locality)
            for (size_t i = 0; i < nodes.size(); ++i) nodes[i] = numa_node_of(*adapters_[i].device);
        const auto distances = distances_to(nodes);

        std::vector<std::tuple<uint64_t, int64_t, size_t, size_t>> order;
        for (size_t adapter = 0; adapter < adapters_.size(); ++adapter) {
            const int64_t nearness =
                wanted_.gpu_folder.empty() || wanted_.ignore_locality
                    ? 0
                    : pci_nearness(wanted_.gpu_folder, pci_folder_of(*adapters_[adapter].device));
            for (size_t nth = 0; nth < adapters_[adapter].ports.size(); ++nth)
                order.emplace_back(distances[adapter], -nearness, nth, adapter);
        }
        std::sort(order.begin(), order.end());
        for (const auto& [distance, farness, nth, adapter] : order)
            take(adapters_[adapter].device, adapters_[adapter].ports[nth]);
    }

    void keep_dormant_ports() {
        const size_t most = wanted_.max_ports != 0 ? wanted_.max_ports : kMaxPorts;
        for (Adapter& adapter : adapters_) {
            for (Port& port : adapter.dormant_ports) {
                const size_t ports = fabric_.ports.size() + fabric_.dormant_ports.size();
                const size_t devices = fabric_.devices.size() + fabric_.dormant_devices.size();
                if (ports >= std::min(most, kMaxPorts) ||
                    (adapter.device && devices == kMaxDevices))
                    break;
                if (adapter.device) {
                    adapter.device->index = static_cast<uint8_t>(devices);
                    fabric_.dormant_devices.push_back(std::move(adapter.device));
                }
                port.index = static_cast<uint8_t>(ports);
                port.card.device = port.device->index;
                fabric_.dormant_ports.push_back(std::move(port));
            }
        }
    }

    // `unclaimed` is null once one of the device's ports has been taken.
    void take(std::unique_ptr<Device>& unclaimed, Port& port) {
        if (wanted_.max_ports != 0 && fabric_.ports.size() == wanted_.max_ports)
            return leave_out(port.card.name, "left out by btl_openib_max_btls.");
        if (fabric_.ports.size() == kMaxPorts ||
            (unclaimed && fabric_.devices.size() == kMaxDevices))
            return leave_out(port.card.name,
                             fmt::format("a process uses at most {} devices and {} ports. Choose "
                                         "them with btl_openib_if_include.",
                                         kMaxDevices, kMaxPorts));
        if (unclaimed) {
            unclaimed->index = static_cast<uint8_t>(fabric_.devices.size());
            fabric_.devices.push_back(std::move(unclaimed));
        }
        port.index = static_cast<uint8_t>(fabric_.ports.size());
        port.card.device = port.device->index;
        fabric_.ports.push_back(std::move(port));
    }

    void report_settings_without_match() {
        if (fabric_.ports.empty() && !unmet_.empty())
            log_.report("no-port-fits",
                        fmt::format("No port is left to use. {} openib_info lists each "
                                    "port's addresses and partitions.",
                                    fmt::join(unmet_, " ")));
        if (!wanted_.warn_nonexistent_if) return;
        const auto report = [this](const FilterList& filter, std::string_view what) {
            std::vector<std::string> entries = filter.unmatched();
            if (entries.empty()) return;
            for (std::string& entry : entries) entry = quote(entry);
            log_.report(filter.parameter(),
                        fmt::format("{}: {} matches no {}. The devices here are {}; openib_info "
                                    "describes them. Set btl_openib_warn_nonexistent_if to 0 to "
                                    "silence this.",
                                    filter.parameter(), fmt::join(entries, ", "), what,
                                    fmt::join(names_, ", ")));
        };
        report(port_filter_, "device or port");
        report(address_filter_, "address of an active RoCE or iWARP port");
    }

    // The engine has one value of each, so the best device that has one decides.
    void apply_device_files() {
        auto receives = config_.receives;
        auto use_rings = config_.use_rings;
        for (const auto& device : fabric_.devices) {
            const DeviceSettings settings = settings_of(*device);
            if (!receives) receives = settings.receives;
            if (!use_rings) use_rings = settings.use_rings;
        }
        fabric_.receives = receives.value_or(ReceiveLayout{});
        fabric_.use_rings = use_rings.value_or(true);
    }

    const Config& config_;
    const FabricConfig& wanted_;
    Log& log_;
    PortFilter port_filter_;
    AddressFilter address_filter_;
    const std::vector<DeviceSection> sections_;
    std::vector<std::string> names_;
    std::vector<std::string> unmet_;  // ports that lack the pkey or GID that was asked for
    std::vector<Adapter> adapters_;
    Fabric fabric_;
};

}  // namespace

void probe(Device& device, const Config& config) {
    constexpr uint32_t kDeepestChosen = 256;
    device.probe(config.queue_pair.send_depth != 0 ? config.queue_pair.send_depth : kDeepestChosen);
}

Fabric open_fabric(const Config& config, Log& log) { return Survey(config, log).run(); }

}  // namespace openib
