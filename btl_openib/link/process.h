// What a process has once, however many workers use it: its settings, its ports, the memory budget,
// the registration cache and the threads that may block.
#pragma once

#include <functional>

#include "btl_openib/base/control_plane.h"
#include "btl_openib/base/timeouts.h"
#include "btl_openib/fabric/fabric.h"
#include "btl_openib/fabric/remote_hosts.h"
#include "btl_openib/health/event.h"
#include "btl_openib/memory/budget.h"

namespace openib {

class Peer;

// These must outlive the engine.
struct Host {
    Directory& directory;
    MemoryEvents& memory_events;
    Log& log;
    Counters& counters;
    // Runs from Engine::progress, once per peer, after the loss has been reported to the log and
    // before the layers are told.
    std::function<void(Peer&)> on_peer_lost;
    // Runs on any thread, with the data lock held.
    std::function<void(health::Event)> on_event{};
    // Whether the program has begun to finalize. Runs on any of our threads.
    std::function<bool()> is_finalizing{};
    // Follows each on_event, on the control thread, for what must not be done under that lock.
    std::function<void()> after_event{};
    // Copies to or from a GPU's memory, and may block. Runs in a background call.
    std::function<void(void* to, const void* from, size_t size)> copy_with_gpu{};
    // Runs as the engine ends, if on_peer_lost never did for a peer that may wait for a message.
    std::function<void()> on_messages_lost{};
};

struct Process {
    Process(Config settings, Fabric opened, Host embedder);

    void trace(std::string_view text) const { host.log.trace(text); }
    bool tracing() const { return host.log.tracing(); }
    size_t most_rails() const {
        return std::min<size_t>(config.max_rails, hosts.own_card().ports.size());
    }

    const Config config;
    const Timeouts timeouts;
    const Host host;
    const ProcessName name;
    const uint32_t local_size;
    // Only the control thread changes its ports, and it holds the data lock to do so.
    Fabric fabric;
    const MemoryBudget budget;
    Card card;                         // as it was published
    RemoteHosts hosts{config.fabric};  // under the data lock
    Registrar registrar;
    RegistrationCache cache;
    ControlPlane control;
};

}  // namespace openib
