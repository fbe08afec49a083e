#include "contrib/softhca/process.h"

#include <fmt/core.h>

#include <cstdlib>
#include <system_error>

#include "contrib/softhca/context.h"
#include "contrib/softhca/text.h"

namespace softhca {

constinit Counters process_counters;

namespace {

std::string_view environment(const char* name) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    return value == nullptr ? "" : value;
}

std::string read_profile(const std::string& path) {
    std::string text;
    FILE* file = std::fopen(path.c_str(), "re");
    int error = errno;
    if (file != nullptr) {
        // No more of a file that is too large than it takes to refuse it.
        std::array<char, BUFSIZ> block{};
        while (text.size() <= kMaxProfileBytes && std::feof(file) == 0 && std::ferror(file) == 0) {
            text.append(block.data(), std::fread(block.data(), 1, block.size(), file));
        }
        error = std::ferror(file) != 0 ? errno : 0;
        (void)std::fclose(file);
    }
    if (error == 0) return text;
    throw Failure(EINVAL, fmt::format("cannot read SOFTHCA_PROFILE {}: {}", quote(path),
                                      std::generic_category().message(error)));
}

void read_environment(Process& state) {
    const auto use = [&](const char* name, auto apply) {
        try {
            if (!environment(name).empty()) apply(environment(name));
        } catch (const Failure& failure) {
            state.environment_error = fmt::format("{}: {}", name, failure.what());
        }
    };
    state.fabric_name = environment("SOFTHCA_FABRIC");
    use("PMIX_RANK", [&](auto text) { parse_into(state.rank, text); });
    use("SOFTHCA_HOSTILE",
        [&](auto text) { state.hostile_seed = parse_number(text, 0, UINT64_MAX); });
    use("SOFTHCA_TRUST_ROOT", [&](auto text) { state.any_root_is_exempt = parse_flag(text); });
    use("SOFTHCA_FAULTS", [&](auto text) { state.faults.arm(text, nullptr, state.rank); });
}

void lock_for_fork() {
    process().mutex.lock();
    process().faults.mutex().lock();
}

void unlock_after_fork() {
    process().faults.mutex().unlock();
    process().mutex.unlock();
}

// The parent's contexts are not the child's, which may open its own.
void start_child() {
    Process& state = process();
    for (Context* context : state.contexts) context->disown();
    state.contexts.clear();
    for (const auto& [bell, fabric] : state.cm_channels) bell->close();
    state.cm_channels.clear();
    state.contexts_opened = 0;
    state.pinned_bytes = 0;
    state.port_counters.clear();
    state.device_counters.clear();
    process_mark() = unique_number();
    for (size_t i = 0; i < kCounterNames.size(); ++i) process_counters[static_cast<Counter>(i)] = 0;
    unlock_after_fork();
}

}  // namespace

Process& process() {
    // Never destroyed: verbs are called from other libraries' destructors.
    static Process* const state = [] {
        auto* made = new Process;
        read_environment(*made);
        pthread_atfork(lock_for_fork, unlock_after_fork, start_child);
        if (!environment("SOFTHCA_STATS").empty()) (void)std::atexit(write_stats);
        return made;
    }();
    return *state;
}

void Process::install(const Profile& profile) {
    devices.clear();
    for (const DeviceProfile& description : profile) {
        Device& device = every_device.emplace_back();
        device.profile = description;
        device.index = static_cast<int>(devices.size());
        const bool iwarp = description.transport == Transport::kIwarp;
        device.node_type = iwarp ? IBV_NODE_RNIC : IBV_NODE_CA;
        device.transport_type = iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
        const auto set = [](auto& field, const std::string& text) {
            text.copy(field, sizeof field - 1);
        };
        set(device.name, description.name);
        set(device.dev_name, fmt::format("softhca{}", device.index));
        set(device.dev_path,
            fmt::format("{}/class/infiniband_verbs/{}", kSysfsPath, device.dev_name));
        set(device.ibdev_path, fmt::format("{}/class/infiniband/{}", kSysfsPath, description.name));
        devices.push_back(&device);
    }
    has_profile = true;
}

const std::vector<Device*>& Process::current_devices() {
    if (!environment_error.empty()) throw Failure(EINVAL, environment_error);
    if (!has_profile) {
        const std::string path(environment("SOFTHCA_PROFILE"));
        install(path.empty() ? parse_profile(kDefaultProfile, "the default profile")
                             : parse_profile(read_profile(path), path));
    }
    return devices;
}

Context& Process::open(Device& device, std::shared_ptr<Fabric> fabric) {
    require(device.profile.open_error == 0, device.profile.open_error);
    return *contexts.emplace_back(new Context(device, std::move(fabric)));
}

std::shared_ptr<Fabric> Process::current_fabric() {
    std::shared_ptr<Fabric> fabric = fabrics[fabric_name].lock();
    if (!fabric) fabrics[fabric_name] = fabric = std::make_shared<Fabric>(fabric_name);
    return fabric;
}

}  // namespace softhca
