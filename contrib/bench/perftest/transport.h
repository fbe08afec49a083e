// What carries this rank's messages.
#pragma once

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

    int max_rails = 0;
    std::vector<Port> ports{};
    int64_t sent_to_peer = 0;
    std::vector<ReadyLink> links_to_peer{};
};

EngineView view_engine(int peer);

bool engine_loaded();

// As openib names it or, where no engine runs, other_components().
Transport find_transport();

// Open MPI's point-to-point components that are open, ours left out.
struct OtherComponents {
    Transport transport;  // such as "pml ob1, btl tcp or vader"
    bool reach_other_hosts = false;
};
const OtherComponents& other_components();

// As in perftest_interface.h. They need an engine, unless there are no ranks.
std::vector<PathTest> try_openib_paths(const std::vector<int>& ranks);
void use_only_port(int port);

}  // namespace openib::perftest
