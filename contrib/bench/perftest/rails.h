// Measures one link rail by rail, and finds the ports that are to blame.
#pragma once

#include "contrib/bench/perftest/job.h"
#include "contrib/bench/perftest/options.h"
#include "contrib/bench/perftest/results.h"

namespace openib::perftest {

// Both ends call these four, the link's first as the leader, and both get the results.
double link_latency(const Partner& partner, double seconds);
double link_bandwidth(const Partner& partner, double seconds);
void measure_link(const Partner& partner, const std::vector<End>& ends, const Options& options,
                  Link& link);
// A rail stays dead or slow only if it is so again.
void retest_rails(const Partner& partner, const std::vector<End>& ends, double slow_factor,
                  Link& link);

// Those whose rails to two or more other ends are all dead or slow, as indices of end and port.
std::vector<std::pair<int, int>> find_bad_ports(const Fabric& fabric);

// The number of active ports that most ends have; of two such numbers, the greater. Ends
// with none do not count.
int usual_port_count(const Fabric& fabric);

// It has no usable port, in a job that needs one or whose other ends have one.
bool lacks_any_port(const End& end, int usual_ports);

bool is_healthy(const Fabric& fabric);

}  // namespace openib::perftest
