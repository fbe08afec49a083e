// All that the engine's parts share. Apart from the cache, it is used under `lock`.
#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "btl_openib/base/spin_lock.h"
#include "btl_openib/connect/connector.h"
#include "btl_openib/engine/handlers.h"
#include "btl_openib/engine/peer.h"

namespace openib {

// These must outlive the engine.
struct Host {
    Directory& directory;
    MemoryEvents& memory_events;
    Log& log;
    Counters& counters;
    // Runs from Engine::progress, once per peer, after the loss has been reported to the log and
    // before the peer's operations complete as failed.
    std::function<void(Peer&)> on_peer_lost;
};

struct Core {
    Core(Config settings, Fabric opened, Host embedder);

    Peer& peer_named(ProcessName name);

    // Posts whatever the peer's links can take now, and leaves the rest to the service thread.
    void pump(Peer& peer);
    // Counts small messages that came by send, and gives a ring to a peer that has earned one.
    void consider_ring(Peer& peer, uint32_t messages);
    void take_back_ring(Peer& peer);
    // Asks for the acknowledgements that free send buffers, and retries those who wait for one.
    void relieve_pools();

    // Runs the background messages and completions, unless another call is at it. Unlocks
    // meanwhile.
    int run_background();

    // Gives the peer up for good. `reason` goes to the user, after the names of both ends.
    void lose(Peer& peer, std::string_view reason);
    // "rank 0 on alpha (mlx5_0:1) and rank 3 on beta (mlx5_1:1)"
    std::string name_both_ends(const Peer& peer, const Path* path) const;

    // Hot fields first.
    SpinLock lock;
    Mailbox mailbox;
    std::vector<Peer*> polled{nullptr};  // those with a ring here, and then a null
    Counters& counters;
    bool attended = false;  // the application has polled the adapters since the service last looked
    bool closing = false;
    bool in_background_call = false;
    HandlerTable handlers;

    const Config config;
    Host host;
    Fabric fabric;
    Card card;
    const MemoryBudget budget;
    Agenda agenda;
    Registrar registrar;
    RegistrationCache cache;
    SendPools pools;
    BufferPool receive_pool;
    Slab probe;
    Buffer* probe_sink = nullptr;
    std::deque<DeviceQueues> queues;  // by Device::index
    LinkCommons link_commons;
    Resources resources;
    Connector connector;
    std::unordered_map<uint64_t, Peer> peers;
    std::vector<Peer*> watched;  // those that have, or have had, a link or work

private:
    struct LossNotice : Completion {
        Core* core;
        Peer* peer;
    };

    const uint32_t ring_slots_;
    const size_t most_rings_;
    std::deque<LossNotice> losses_;
};

}  // namespace openib
