// The calls of softhca.h that the tests' rig uses.
#include "tests/sim/adapter.h"

namespace openib::sim {
namespace {

int for_ports(const char* device, int port, const std::function<void(Adapter&, unsigned)>& act) {
    bool found = false;
    for (const auto& adapter : network().adapters) {
        if (device && adapter->profile.name != device) continue;
        for (int number = 1; number <= std::ssize(adapter->profile.ports); ++number) {
            if (port != 0 && port != number) continue;
            act(*adapter, number);
            found = true;
        }
    }
    return found ? 0 : ENODEV;
}

int change_ports(const char* device, int port, const Adapter::PortChange& change) {
    return for_ports(device, port, [&](Adapter& adapter, unsigned number) {
        adapter.change_port(number, change);
    });
}

}  // namespace

extern "C" {

int softhca_load_profile(const char* text) {
    return softhca::zero_or_errno([&] {
        network().adapters.clear();
        for (auto& device :
             softhca::parse_profile(text ? text : softhca::kDefaultProfile, "profile"))
            network().adapters.push_back(std::make_shared<Adapter>(std::move(device)));
    });
}

// There is only one.
void softhca_use_fabric(const char* /*name*/) {}

// The choices follow from the simulator's seed.
void softhca_set_hostile(uint64_t seed) { network().is_hostile = seed != 0; }

int softhca_arm_context_faults(ibv_context* context, const char* schedule) {
    return softhca::zero_or_errno([&] { network().faults.arm(schedule, context, 0); });
}

int softhca_arm_faults(const char* schedule) {
    return softhca_arm_context_faults(nullptr, schedule);
}

void softhca_clear_faults() { network().faults.clear(); }

int softhca_set_link(const char* device, int port, softhca_link link) {
    return for_ports(device, port,
                     [=](Adapter& adapter, unsigned number) { adapter.set_link(number, link); });
}

int softhca_set_lid(const char* device, int port, uint16_t lid) {
    return change_ports(device, port, [=](softhca::Port& changed) {
        changed.attr.lid = lid;
        return IBV_EVENT_LID_CHANGE;
    });
}

int softhca_set_gid(const char* device, int port, int index, const ibv_gid* gid) {
    return change_ports(device, port, [=](softhca::Port& changed) {
        changed.gids.at(index).value = *gid;
        return IBV_EVENT_GID_CHANGE;
    });
}

int softhca_set_pkey(const char* device, int port, int index, uint16_t pkey) {
    return change_ports(device, port, [=](softhca::Port& changed) {
        changed.pkeys.at(index) = pkey;
        return IBV_EVENT_PKEY_CHANGE;
    });
}

int softhca_kill_device(const char* device) {
    return for_ports(device, 0, [](Adapter& adapter, unsigned) { adapter.kill(); });
}

int64_t softhca_counter(const char* name, const char* device, int /*port*/) {
    const auto* found = std::ranges::find(softhca::kCounterNames, name);
    if (found == softhca::kCounterNames.end()) return -1;
    const size_t counter = found - softhca::kCounterNames.begin();
    if (!device) return network().counts[counter];
    int64_t count = -1;
    for_ports(device, 1,
              [&](const Adapter& adapter, unsigned) { count = adapter.counts[counter]; });
    return count;
}

}  // extern "C"

}  // namespace openib::sim
