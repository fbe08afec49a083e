#include "opal/mca/common/openib/perftest_interface.h"

#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "opal/mca/common/openib/runtime.h"

namespace openib {
namespace {

std::set<const Peer*> lost_on_trial;

bool survive_trial(Peer& peer) {
    lost_on_trial.insert(&peer);
    return true;
}

Peer* start_trial(Runtime& runtime, int rank) {
    Peer* peer = runtime.reach(&ompi_comm_peer_lookup(&ompi_mpi_comm_world.comm, rank)->super);
    if (!peer) return nullptr;
    Engine& engine = runtime.engine();
    engine.send(*peer, engine.allocate(*peer, 0), kJobTotalTag, 0, nullptr);
    engine.wake_behind_messages(*peer);
    return peer;
}

PathTest finish_trial(Runtime& runtime, Peer* peer) {
    if (!peer) return PathTest::kNoPath;
    while (!runtime.engine().has_acknowledged_all(*peer)) {
        runtime.engine().poll();
        if (lost_on_trial.contains(peer)) return PathTest::kNoAnswer;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return PathTest::kWorks;
}

}  // namespace
}  // namespace openib

const char* openib_perftest_transport() {
    using namespace openib;
    static std::string text;
    if (!Runtime::running()) return nullptr;
    text = transport_as<nlohmann::json>(Runtime::running()->transport().look()).dump();
    return text.c_str();
}

// All at once, so that silent peers cost one timeout together.
void openib_perftest_try_paths(const int* ranks, size_t count, openib::PathTest* results) {
    using namespace openib;
    Runtime& runtime = *Runtime::running();
    const auto usual = std::exchange(runtime.survive_loss, survive_trial);
    std::vector<Peer*> peers;
    for (const int rank : std::span(ranks, count)) peers.push_back(start_trial(runtime, rank));
    for (size_t at = 0; at < count; ++at) results[at] = finish_trial(runtime, peers[at]);
    runtime.survive_loss = usual;
}

void openib_perftest_use_port(int port) {
    openib::Runtime::running()->engine().confine_transfers(port < 0 ? std::nullopt
                                                                    : std::optional<uint8_t>(port));
}
