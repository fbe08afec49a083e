// Measures one link rail by rail, and finds the ports that are to blame.
#pragma once

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// Both ends call it, the link's first as the leader. Only the leader's `link` is filled in.
void measure_link(const Partner& partner, const std::vector<End>& ends, double seconds, Link& link);

// Those whose rails to two or more other ends are all dead or slow, as indices of end and port.
std::vector<std::pair<int, int>> find_bad_ports(const Fabric& fabric);

// The number of active ports that most ends have; of two such numbers, the greater.
int usual_port_count(const Fabric& fabric);

bool is_healthy(const Fabric& fabric);

}  // namespace openib::perftest
