// Owns the endpoints through the engine. Those of this job last until the end, and those of
// another job while a communicator includes that job.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "btl_openib/match/engine_endpoint.h"

namespace openib::mtl {

// All calls need the matching lock.
class EngineEndpoints {
public:
    EngineEndpoints(match::Protocol& protocol, gpu::GpuMemory& memory, uint32_t own_job,
                    std::optional<size_t> eager_limit)
        : protocol_(protocol), memory_(memory), own_job_(own_job), eager_limit_(eager_limit) {}

    [[gnu::always_inline]] match::Endpoint* find(const Peer& peer) const {
        return peer.index < by_peer_.size() ? by_peer_[peer.index] : nullptr;
    }
    // For a peer that has none.
    match::Endpoint& add(Peer& peer);
    // For the result of Engine::reach, whose release this takes over.
    match::Endpoint& reached(Peer& peer);

    // A communicator with processes of these other jobs has been made, or freed.
    void hold(std::span<const uint32_t> jobs);
    void let_go(std::span<const uint32_t> jobs);

    // Before the engine is destroyed.
    void detach_from_peers();

private:
    struct Foreign {
        match::EngineEndpoint endpoint;
        unsigned reaches = 0;

        Foreign(const match::Protocol& protocol, gpu::GpuMemory& memory, Peer& peer,
                std::optional<size_t> eager_limit)
            : endpoint(protocol, memory.engine(), peer, eager_limit, &memory) {}
    };
    struct Job {
        unsigned communicators = 0;
        std::map<const Peer*, Foreign> endpoints;
    };

    void free_unheld();
    void detach(Foreign& foreign);

    std::vector<match::Endpoint*> by_peer_;  // by Peer::index
    match::Protocol& protocol_;
    gpu::GpuMemory& memory_;
    const uint32_t own_job_;
    const std::optional<size_t> eager_limit_;
    std::deque<match::EngineEndpoint> own_;
    std::map<uint32_t, Job> other_jobs_;
};

}  // namespace openib::mtl
