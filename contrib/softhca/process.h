// The state that belongs to the whole process. Nothing is set up before the first verb, so the
// library is harmless in a program that uses none.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "contrib/softhca/counters.h"
#include "contrib/softhca/fabric.h"
#include "contrib/softhca/faults.h"
#include "contrib/softhca/profile.h"

namespace softhca {

class Context;

// Nothing is there, but device_files.cc pretends otherwise.
inline constexpr const char* kSysfsPath = "/sys/softhca";

struct Device : ibv_device {
    // Vendor libraries look behind the public part to see whether a device is theirs.
    std::array<char, 512> vendor_space{};
    int index = 0;
    DeviceProfile profile;  // its ports change under the process's mutex
};

struct Process {
    // Guards all but the atomics and `faults`. It is taken before any context's mutex.
    std::mutex mutex;
    std::vector<Device*> devices;
    std::list<Device> every_device;  // lists that were handed out stay valid
    bool has_profile = false;
    std::string fabric_name;
    std::map<std::string, std::weak_ptr<Fabric>> fabrics;
    std::vector<Context*> contexts;
    std::map<Bell*, Fabric*> cm_channels;
    std::map<std::pair<std::string, int>, Counters> port_counters;
    std::map<std::string, Counters> device_counters;
    uint64_t contexts_opened = 0;
    uint64_t rank = 0;
    bool any_root_is_exempt = false;  // from the memlock limit
    std::string environment_error;

    std::atomic<uint64_t> hostile_seed = 0;
    std::atomic<uint64_t> pinned_bytes = 0;
    Faults faults;

    void install(const Profile& profile);
    // Reads SOFTHCA_PROFILE unless a profile is installed. Throws if the environment is bad.
    const std::vector<Device*>& current_devices();
    std::shared_ptr<Fabric> current_fabric();
    Context& open(Device& device, std::shared_ptr<Fabric> fabric);
};

Process& process();

// Appends the counters to the file that SOFTHCA_STATS names.
void write_stats();

}  // namespace softhca
