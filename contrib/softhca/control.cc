// The functions of softhca.h.
#include <fmt/core.h>

#include "contrib/softhca/context.h"
#include "contrib/softhca/text.h"

namespace softhca {
namespace {

bool is_chosen(const DeviceProfile& device, const char* name) {
    return name == nullptr || device.name == name;
}

// A program on the ConnectX model holds libmlx5's context, which shares a descriptor with ours.
ibv_context* own_context(ibv_context* given) {
    if (given == nullptr || given->cmd_fd < 0) return given;
    const std::lock_guard guard(process().mutex);
    for (Context* context : process().contexts) {
        if (context->handle()->cmd_fd == given->cmd_fd) return context->handle();
    }
    throw Failure(ENODEV, "the context is not one of softhca's");
}

void change_context(Context& context, int port, const PortChange& change) {
    const std::lock_guard guard(context.mutex);
    for (int number = 1; context.has_port(number); ++number) {
        if (port == 0 || port == number) context.change_port(number, change);
    }
}

int change_ports(const char* name, int port, const PortChange& change) {
    return zero_or_errno([&] {
        Process& state = process();
        const std::lock_guard guard(state.mutex);
        bool found = false;
        for (Device* device : state.current_devices()) {
            if (!is_chosen(device->profile, name)) continue;
            for (int number = 1; number <= device->profile.attr.phys_port_cnt; ++number) {
                if (port != 0 && port != number) continue;
                change(device->profile.ports[number - 1]);
                found = true;
            }
        }
        for (Context* context : state.contexts) {
            if (!is_chosen(context->profile(), name)) continue;
            change_context(*context, port, change);
            found |= port == 0 || context->has_port(port);
        }
        if (!found) {
            throw Failure(ENODEV, fmt::format("there is no port {} on {}", port,
                                              name == nullptr ? "any device" : quote(name)));
        }
    });
}

void check_index(int index, int size) {
    if (index >= 0 && index < size) return;
    throw Failure(EINVAL, fmt::format("table index {} is not from 0 to {}", index, size - 1));
}

}  // namespace
}  // namespace softhca

using namespace softhca;

extern "C" {

int softhca_load_profile(const char* text) {
    return zero_or_errno([&] {
        const Profile profile = parse_profile(text == nullptr ? kDefaultProfile : text, "profile");
        const std::lock_guard guard(process().mutex);
        process().install(profile);
    });
}

void softhca_use_fabric(const char* name) {
    const std::lock_guard guard(process().mutex);
    process().fabric_name = name == nullptr ? std::to_string(unique_number()) : name;
}

void softhca_set_hostile(uint64_t seed) { process().hostile_seed = seed; }

int softhca_arm_faults(const char* schedule) {
    return softhca_arm_context_faults(nullptr, schedule);
}

int softhca_arm_context_faults(ibv_context* context, const char* schedule) {
    return zero_or_errno(
        [&] { process().faults.arm(schedule, own_context(context), process().rank); });
}

void softhca_clear_faults() { process().faults.clear(); }

int softhca_set_link(const char* device, int port, softhca_link link) {
    return change_ports(device, port, link_change(link));
}

int softhca_set_context_link(ibv_context* context, int port, softhca_link link) {
    return zero_or_errno([&] {
        Context& ours = Context::of(own_context(context));
        if (port != 0 && !ours.has_port(port)) {
            throw Failure(ENODEV, fmt::format("the context has no port {}", port));
        }
        change_context(ours, port, link_change(link));
    });
}

int softhca_set_lid(const char* device, int port, uint16_t lid) {
    return change_ports(device, port, [&](Port& target) {
        target.attr.lid = lid;
        return IBV_EVENT_LID_CHANGE;
    });
}

int softhca_set_gid(const char* device, int port, int index, const ibv_gid* gid) {
    return change_ports(device, port, [&](Port& target) {
        check_index(index, kMaxGids);
        Gid& entry = target.gids[index];
        entry.value = *gid;
        entry.query_fails = false;
        if (target.transport == Transport::kRoce && entry.type == IBV_GID_TYPE_IB) {
            entry.type = IBV_GID_TYPE_ROCE_V2;
        }
        return IBV_EVENT_GID_CHANGE;
    });
}

int softhca_set_pkey(const char* device, int port, int index, uint16_t pkey) {
    return change_ports(device, port, [&](Port& target) {
        check_index(index, kMaxPkeys);
        target.pkeys[index] = pkey;
        return IBV_EVENT_PKEY_CHANGE;
    });
}

int softhca_kill_device(const char* device) {
    return zero_or_errno([&] {
        const std::lock_guard guard(process().mutex);
        bool found = false;
        for (Context* context : process().contexts) {
            if (!is_chosen(context->profile(), device)) continue;
            const std::lock_guard context_guard(context->mutex);
            context->kill();
            found = true;
        }
        if (!found) throw Failure(ENODEV, "the device to be killed is not open");
    });
}

int softhca_fail_queue_pairs(ibv_context* context) {
    if (zero_or_errno([&] { context = own_context(context); }) != 0) return 0;
    const std::lock_guard guard(process().mutex);
    int failed = 0;
    for (Context* open : process().contexts) {
        if (context != nullptr && open->handle() != context) continue;
        const std::lock_guard context_guard(open->mutex);
        failed += open->fail_connected_qps();
    }
    return failed;
}

int64_t softhca_counter(const char* name, const char* device, int port) {
    const auto* found = std::ranges::find(kCounterNames, name);
    if (found == kCounterNames.end()) return -1;
    const auto counter = static_cast<Counter>(found - kCounterNames.begin());
    if (device == nullptr) return process_counters[counter];
    const std::lock_guard guard(process().mutex);
    if (is_per_device(counter)) {
        const auto known = process().device_counters.find(device);
        return known == process().device_counters.end() ? 0 : known->second[counter].load();
    }
    if (!is_per_port(counter)) return -1;
    int64_t sum = 0;
    for (int number = 1; number <= kMaxPorts; ++number) {
        const auto known = process().port_counters.find({device, number});
        if (known == process().port_counters.end() || (port != 0 && port != number)) continue;
        sum += known->second[counter];
    }
    return sum;
}

}  // extern "C"
