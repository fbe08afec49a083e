// What carries this rank's messages.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// The engine, as openib_top would show it. All is empty if this rank has none.
struct EngineView {
    struct ReadyLink {
        std::string port;
        std::string remote_port;
    };

    bool has_mtl = false;
    int max_rails = 0;
    std::vector<Port> ports{};
    std::array<double, kMostRails> port_bytes{};  // the last has those of all further ports
    int64_t sent_to_peer = 0;
    std::vector<ReadyLink> links_to_peer{};
};

EngineView view_engine(int peer);

// Open MPI's point-to-point components that are open, such as "pml ob1, btl tcp or vader". With
// `has_engine`, ours are left out.
std::string other_components(bool has_engine);

}  // namespace openib::perftest
