#include "contrib/softhca/profile.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <net/if.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <set>

#include "contrib/softhca/profile_file.h"

namespace softhca {
namespace {

using Text = std::string_view;

// What makes a port's default addresses differ from those of the others.
struct Identity {
    uint64_t host;
    uint64_t guid;     // big-endian
    unsigned ordinal;  // among all the ports of the profile
};

ibv_gid parse_address(const std::string& text, const Identity& identity) {
    const std::string word = lower_case(text);
    const unsigned host = identity.host % 65000 + 1;
    std::string address = text;
    if (word == "ipv4") {
        address = fmt::format("{}.{}.{}.{}", 10 + identity.ordinal / 256, identity.ordinal % 256,
                              host / 256, host % 256);
    }
    if (word == "ipv6") address = fmt::format("fd00:{:x}::{:x}", identity.ordinal, host);
    if (word == "link-local") address = "fe80::";
    if (address.find(':') == std::string::npos) address.insert(0, "::ffff:");
    ibv_gid gid{};
    if (inet_pton(AF_INET6, address.c_str(), gid.raw) != 1) {
        refuse(text, "an IP address, link-local, ipv4, ipv6, empty or error");
    }
    if (word == "link-local") gid.global.interface_id = identity.guid;
    return gid;
}

// ADDRESS [v1|v2] [netdev=NAME|ifindex=N]
Gid parse_gid(Text text, Transport transport, const Identity& identity) {
    const std::vector<std::string> words = split(text, " \t,=");
    if (words.empty() || lower_case(text) == "empty") return {};
    if (lower_case(text) == "error") return {.query_fails = true};
    Gid gid{.value = parse_address(words[0], identity),
            .type = transport == Transport::kRoce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB};
    for (size_t i = 1; i < words.size(); ++i) {
        const std::string word = lower_case(words[i]);
        if (word == "ifindex" && i + 1 < words.size()) {
            parse_into(gid.ifindex, words[++i]);
        } else if (word == "netdev" && i + 1 < words.size()) {
            gid.ifindex = if_nametoindex(words[++i].c_str());
            if (gid.ifindex == 0) refuse(words[i], "a network interface of this host");
        } else if (transport == Transport::kRoce && (word == "v1" || word == "v2")) {
            gid.type = word == "v1" ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
        } else {
            refuse(words[i], "netdev=NAME, ifindex=N or, on RoCE, v1 or v2");
        }
    }
    return gid;
}

void read_tables(Section& section, Port& port, const Identity& identity) {
    bool listed = false;
    for (int i = 0; i < kMaxGids; ++i) {
        listed |= section.take(fmt::format("gid.{}", i), [&](Text text) {
            port.gids[i] = parse_gid(text, port.transport, identity);
        });
    }
    if (!listed) {
        std::vector<Text> usual{port.transport == Transport::kIwarp ? "ipv4" : "link-local"};
        if (port.transport == Transport::kRoce) {
            usual = {"link-local v1", "link-local v2", "ipv4 v1", "ipv4 v2"};
        }
        std::ranges::transform(usual, port.gids.begin(), [&](Text text) {
            return parse_gid(text, port.transport, identity);
        });
    }
    port.attr.gid_tbl_len = kMaxGids;
    section.take("gid_tbl_len", [&](Text text) {
        port.attr.gid_tbl_len = static_cast<int>(parse_number(text, 1, 1024));
    });
    port.pkeys[0] = 0xffff;
    port.attr.pkey_tbl_len = port.transport == Transport::kInfiniBand ? kMaxPkeys : 1;
    section.take("pkeys", [&](Text text) {
        const std::vector<std::string> words = split(text, " \t,");
        if (words.empty() || words.size() > kMaxPkeys) refuse(text, "a list of 1 to 16 keys");
        for (size_t i = 0; i < words.size(); ++i) parse_into(port.pkeys[i], words[i]);
        port.attr.pkey_tbl_len = std::max<uint16_t>(port.attr.pkey_tbl_len, words.size());
    });
    section.take("pkey_tbl_len", [&](Text text) {
        const auto unused =
            std::ranges::find_if(port.pkeys.rbegin(), port.pkeys.rend(), std::identity());
        port.attr.pkey_tbl_len =
            parse_number(text, std::max<ptrdiff_t>(port.pkeys.rend() - unused, 1), 1024);
    });
}

// XDR's code, 256, fits only in a field that older headers lack. The old field then says NDR.
template <class Attributes>
void set_speed(Attributes& attr, uint32_t code) {
    constexpr uint8_t kNdr = 128;
    attr.active_speed = code > UINT8_MAX ? kNdr : code;
    if constexpr (requires { attr.active_speed_ex; }) attr.active_speed_ex = code;
}

ibv_mtu parse_mtu(Text text) {
    return parse_choice<ibv_mtu>(text, {{"256", IBV_MTU_256},
                                        {"512", IBV_MTU_512},
                                        {"1024", IBV_MTU_1024},
                                        {"2048", IBV_MTU_2048},
                                        {"4096", IBV_MTU_4096}});
}

Port read_port(Section& section, Transport transport, uint32_t max_message,
               const Identity& identity) {
    const bool infiniband = transport == Transport::kInfiniBand;
    Port port{.transport = transport};
    ibv_port_attr& attr = port.attr;
    attr.state = IBV_PORT_ACTIVE;
    attr.max_mtu = IBV_MTU_4096;
    attr.active_mtu = infiniband ? IBV_MTU_4096 : IBV_MTU_1024;
    attr.max_msg_sz = max_message;
    attr.max_vl_num = 1;
    attr.active_width = 2;  // 4x
    attr.link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
    if (infiniband) {
        attr.lid = (identity.host % 3000 + 1) * 16 + identity.ordinal;
        attr.sm_lid = 1;
        attr.subnet_timeout = 18;
    } else if (transport == Transport::kRoce) {
        attr.flags = IBV_QPF_GRH_REQUIRED;
        attr.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
    }
    section.take("state", [&](Text text) {
        attr.state = parse_choice<ibv_port_state>(text, {{"active", IBV_PORT_ACTIVE},
                                                         {"down", IBV_PORT_DOWN},
                                                         {"init", IBV_PORT_INIT},
                                                         {"armed", IBV_PORT_ARMED}});
    });
    section.take_number("lid", attr.lid);
    section.take_number("sm_lid", attr.sm_lid);
    section.take("lmc", [&](Text text) { attr.lmc = parse_number(text, 0, 7); });
    section.take("max_mtu", [&](Text text) { attr.max_mtu = parse_mtu(text); });
    attr.active_mtu = std::min(attr.active_mtu, attr.max_mtu);
    section.take("active_mtu", [&](Text text) {
        attr.active_mtu = parse_mtu(text);
        if (attr.active_mtu > attr.max_mtu) refuse(text, "within max_mtu");
    });
    uint16_t speed = 32;  // EDR
    section.take_number("speed", speed);
    set_speed(attr, speed);
    section.take_number("width", attr.active_width);
    section.take("wire", [&](Text text) { port.wire = hash_of(lower_case(text)); });
    section.take("segment", [&](Text text) { port.segment = hash_of(lower_case(text)); });
    section.take_flag("silent", port.silent);
    section.take_flag("drop_link_local", port.drops_link_local);
    section.take("latency_us", [&](Text text) {
        port.latency = std::chrono::microseconds(parse_number(text, 0, UINT32_MAX));
    });
    section.take_number("bytes_per_second", port.bytes_per_second);
    section.take_number("bytes_per_second_per_qp", port.bytes_per_second_per_qp);
    section.take("arp_timeout_ms", [&](Text text) {
        port.arp_timeout = std::chrono::milliseconds(parse_number(text, 0, UINT32_MAX));
    });
    read_tables(section, port, identity);
    section.finish();
    return port;
}

void read_limits(Section& section, DeviceProfile& device) {
    ibv_device_attr& attr = device.attr;
    const auto limit = [&](const char* key, int& target, int usual) {
        target = usual;
        section.take_number(key, target);
    };
    limit("max_qp", attr.max_qp, 65536);
    limit("max_qp_wr", attr.max_qp_wr, 16384);
    limit("max_sge", attr.max_sge, 16);
    limit("max_sge_rd", attr.max_sge_rd, attr.max_sge);
    limit("max_cq", attr.max_cq, 65536);
    limit("max_cqe", attr.max_cqe, (1 << 20) - 1);
    limit("max_mr", attr.max_mr, 65536);
    limit("max_pd", attr.max_pd, 65536);
    limit("max_ah", attr.max_ah, 65536);
    limit("max_qp_rd_atom", attr.max_qp_rd_atom, 16);
    limit("max_qp_init_rd_atom", attr.max_qp_init_rd_atom, attr.max_qp_rd_atom);
    limit("max_srq", attr.max_srq, 4096);
    limit("max_srq_wr", attr.max_srq_wr, 16384);
    limit("max_srq_sge", attr.max_srq_sge, attr.max_sge);
    attr.max_res_rd_atom = 1 << 20;
    attr.max_mr_size = UINT64_MAX;
    section.take_number("max_mr_size", attr.max_mr_size);
    section.take_number("max_inline", device.max_inline);
    section.take_number("max_registered_bytes", device.max_registered_bytes);
    section.take_flag("memlock_binds_root", device.memlock_binds_root);
    section.take_flag("memlock_per_context", device.memlock_per_context);
}

void read_costs(Section& section, DeviceProfile& device) {
    section.take("command_us", [&](Text text) {
        device.command_time = std::chrono::microseconds(parse_number(text, 0, UINT32_MAX));
    });
    section.take("register_us", [&](Text text) {
        device.register_time = std::chrono::microseconds(parse_number(text, 0, UINT32_MAX));
    });
    section.take("register_page_ns", [&](Text text) {
        device.register_page_time = std::chrono::nanoseconds(parse_number(text, 0, 1'000'000));
    });
    section.take_number("adapter_qps", device.adapter_qps);
    section.take_number("adapter_ahs", device.adapter_ahs);
    section.take("queue_memory", [&](Text text) {
        using enum QueueFamily;
        // cxgb4's queues are the kernel's memory, which no limit counts.
        device.queue_memory.family = parse_choice<QueueFamily>(text, {{"none", kNone},
                                                                      {"mlx4", kMlx4},
                                                                      {"mlx5", kMlx5},
                                                                      {"irdma", kIrdma},
                                                                      {"bnxt_re", kBnxtRe},
                                                                      {"cxgb4", kNone}});
    });
    section.take_number("wqe_bytes", device.queue_memory.wqe_bytes);
    section.take_number("cqe_bytes", device.queue_memory.cqe_bytes);
}

void read_features(Section& section, DeviceProfile& device) {
    const auto feature = [&](const char* key, Feature& target) {
        section.take(key, [&](Text text) {
            target = parse_choice<Feature>(
                text,
                {{"yes", Feature::kWorks}, {"no", Feature::kAbsent}, {"fails", Feature::kFails}});
        });
    };
    if (device.transport == Transport::kIwarp) {
        device.ud = device.atomics = Feature::kAbsent;
    } else {
        feature("ud", device.ud);
    }
    feature("srq", device.srq);
    feature("atomics", device.atomics);
    ibv_device_attr& attr = device.attr;
    if (device.srq == Feature::kAbsent) attr.max_srq = attr.max_srq_wr = attr.max_srq_sge = 0;
    attr.atomic_cap = device.atomics == Feature::kAbsent ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA;
    section.take_flag("in_order", device.in_order);
    section.take_flag("adaptive_routing", device.adaptive_routing);
    section.take_flag("solicited_arming", device.solicited_arming);
    section.take_flag("posts_after_error", device.posts_after_error);
    section.take_number("ece", device.ece_options);
    section.take("dmabuf", [&](Text text) {
        device.dmabuf = text == "fails"    ? Feature::kFails
                        : parse_flag(text) ? Feature::kWorks
                                           : Feature::kAbsent;
    });
    section.take("inline", [&](Text text) {
        device.ignores_inline = parse_choice<bool>(text, {{"granted", false}, {"ignored", true}});
    });
    section.take("comp_vectors", [&](Text text) {
        device.comp_vectors = static_cast<int>(parse_number(text, 1, 63));
    });
    section.take("open_error", [&](Text text) { device.open_error = parse_errno(text); });
}

void read_cm(Section& section, CmProfile& cm) {
    const auto delay = [&](const char* key, Duration& target) {
        section.take(key, [&](Text text) {
            target = std::chrono::milliseconds(parse_number(text, 0, UINT32_MAX));
        });
    };
    section.take("cm", [&](Text text) {
        if (parse_flag(text) && !cm.present) refuse(text, "possible on InfiniBand");
        cm.present = parse_flag(text);
    });
    section.take("cm_lookup_failures",
                 [&](Text text) { cm.lookup_failure_rate = parse_rate(text); });
    delay("cm_accept_delay_ms", cm.accept_delay);
    delay("cm_timeout_ms", cm.timeout);
    delay("cm_late_disconnect_ms", cm.late_disconnect_delay);
    section.take("cm_disconnect_event", [&](Text text) {
        using enum DisconnectEvent;
        cm.disconnect_event = parse_choice<DisconnectEvent>(
            text, {{"normal", kNormal}, {"early", kEarly}, {"late", kLate}, {"never", kNever}});
    });
}

// `ports` holds the sections [port 1], [port 2]... that follow the device's.
DeviceProfile read_device(const std::string& name, Section& section, std::map<int, Section>& ports,
                          unsigned ordinal) {
    utsname system{};
    uname(&system);
    DeviceProfile device;
    device.name = name;
    section.take("transport", [&](Text text) {
        using enum Transport;
        device.transport = parse_choice<Transport>(
            text, {{"infiniband", kInfiniBand}, {"roce", kRoce}, {"iwarp", kIwarp}});
    });
    ibv_device_attr& attr = device.attr;
    std::strcpy(attr.fw_ver, "1.0.0");
    device.adapter = hash_of(fmt::format("{}/{}", system.nodename, name));
    uint64_t guid = device.adapter << 8U;
    section.take_number("guid", guid);
    attr.node_guid = attr.sys_image_guid = htobe64(guid);
    attr.page_size_cap = 0xfffff000;
    attr.device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_RC_RNR_NAK_GEN;
    attr.max_pkeys = kMaxPkeys;
    attr.local_ca_ack_delay = 15;
    section.take_number("vendor", attr.vendor_id);
    section.take_number("part", attr.vendor_part_id);
    read_limits(section, device);
    read_costs(section, device);
    read_features(section, device);
    device.cm.present = device.transport != Transport::kInfiniBand;
    read_cm(section, device.cm);
    uint32_t max_message = 1U << 30U;
    section.take_number("max_msg_sz", max_message);
    section.finish();

    attr.phys_port_cnt = ports.empty() ? 1 : ports.rbegin()->first;
    for (int number = 1; number <= attr.phys_port_cnt; ++number) {
        const Identity identity{hash_of(system.nodename), htobe64(guid + number), ordinal++};
        Section& settings = ports.try_emplace(number, "", "").first->second;
        device.ports.push_back(read_port(settings, device.transport, max_message, identity));
        attr.max_pkeys = std::max(attr.max_pkeys, device.ports.back().attr.pkey_tbl_len);
    }
    return device;
}

// The argument of a heading such as [device soft0], or nothing if it is of another kind.
std::string argument_of(const Section& section, Text kind) {
    const std::vector<std::string> words = split(section.title(), " \t");
    return words.size() == 2 && lower_case(words[0]) == kind ? words[1] : "";
}

}  // namespace

Profile parse_profile(Text text, Text origin) {
    if (text.size() > kMaxProfileBytes) {
        throw Failure(EFBIG, fmt::format("{}: a profile has at most {} MiB", origin,
                                         kMaxProfileBytes >> 20U));
    }
    std::vector<Section> sections = read_sections(text, origin);
    const auto check_version = [](Text version) {
        if (version != "1") refuse(version, "1, the only version that this softhca reads");
    };
    if (!sections[0].take("version", check_version)) {
        sections[0].fail("a profile starts with \"version = 1\"");
    }
    sections[0].finish();

    Profile profile;
    std::set<std::string> names;
    unsigned ordinal = 0;
    for (auto next = sections.begin() + 1; next != sections.end();) {
        Section& section = *next++;
        const std::string name = argument_of(section, "device");
        if (name.empty()) {
            section.fail(quote(section.title()) + " is not [device NAME], or [port N] after one");
        }
        if (!names.insert(name).second) section.fail("there is already a device " + quote(name));
        if (names.size() > kMaxProfileDevices) {
            section.fail(fmt::format("a profile has at most {} devices", kMaxProfileDevices));
        }
        std::map<int, Section> ports;
        for (; next != sections.end() && !argument_of(*next, "port").empty(); ++next) {
            const std::string digits = argument_of(*next, "port");
            const int number = digits.size() == 1 ? digits[0] - '0' : 0;
            if (number < 1 || number > kMaxPorts || !ports.emplace(number, *next).second) {
                next->fail("a device has ports 1 to 4, each once");
            }
        }
        profile.push_back(read_device(name, section, ports, ordinal));
        ordinal += profile.back().ports.size();
    }
    return profile;
}

}  // namespace softhca
