#pragma once

namespace openib::perftest {

// This process's resident anonymous memory, which includes every page that it has registered.
double private_mib();

// Every rank exchanges messages with every other. Returns the ranks' mean growth since `before`.
double measure_added_mib(double before);

}  // namespace openib::perftest
