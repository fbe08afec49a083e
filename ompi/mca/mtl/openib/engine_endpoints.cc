#include "ompi/mca/mtl/openib/engine_endpoints.h"

namespace openib::mtl {

match::Endpoint& EngineEndpoints::add(Peer& peer) {
    match::Endpoint* endpoint = nullptr;
    if (peer.name.job == own_job_) {
        endpoint = &own_.emplace_back(protocol_, memory_.engine(), peer, eager_limit_, &memory_);
    } else {
        auto& endpoints = other_jobs_[peer.name.job].endpoints;
        endpoint = &endpoints.try_emplace(&peer, protocol_, memory_, peer, eager_limit_)
                        .first->second.endpoint;
        memory_.engine().pin(peer, true);
    }
    by_peer_.resize(std::max<size_t>(by_peer_.size(), peer.index + 1));
    by_peer_[peer.index] = endpoint;
    return *endpoint;
}

match::Endpoint& EngineEndpoints::reached(Peer& peer) {
    auto& endpoint = find(peer) ? *find(peer) : add(peer);
    if (peer.name.job != own_job_) ++other_jobs_.at(peer.name.job).endpoints.at(&peer).reaches;
    return endpoint;
}

void EngineEndpoints::hold(std::span<const uint32_t> jobs) {
    for (const uint32_t job : jobs) ++other_jobs_[job].communicators;
}

void EngineEndpoints::let_go(std::span<const uint32_t> jobs) {
    for (const uint32_t job : jobs) --other_jobs_.at(job).communicators;
    free_unheld();
}

void EngineEndpoints::detach_from_peers() {
    for (auto& [number, job] : other_jobs_) {
        for (auto& [peer, foreign] : job.endpoints) detach(foreign);
    }
}

// An endpoint with a transfer under way, or a message for a communicator that is yet to be made,
// stays until a later call.
void EngineEndpoints::free_unheld() {
    std::optional<match::EndpointSet> in_use;
    for (auto job = other_jobs_.begin(); job != other_jobs_.end();) {
        auto& [communicators, endpoints] = job->second;
        for (auto at = endpoints.begin(); communicators == 0 && at != endpoints.end();) {
            if (!in_use) in_use = protocol_.endpoints_in_use_if_due();
            if (!in_use) return;
            if (in_use->contains(&at->second.endpoint)) {
                ++at;
                continue;
            }
            protocol_.forget(at->second.endpoint);
            detach(at->second);
            at = endpoints.erase(at);
        }
        job = communicators == 0 && endpoints.empty() ? other_jobs_.erase(job) : std::next(job);
    }
}

void EngineEndpoints::detach(Foreign& foreign) {
    Peer& peer = *foreign.endpoint.peer;
    by_peer_[peer.index] = nullptr;
    for (; foreign.reaches != 0; --foreign.reaches) memory_.engine().release(peer);
    memory_.engine().pin(peer, false);
}

}  // namespace openib::mtl
