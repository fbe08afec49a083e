#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace openib::perftest {

// A kind of figure, and the one parameter that tells its figures apart.
struct Quantity {
    const char* name;
    const char* title;
    const char* parameter;
    const char* unit;
};

struct Figure {
    const Quantity* quantity;
    size_t parameter;
    double value;
};

using Record = std::function<void(const Figure&)>;

struct Link {
    int first = 0;  // indices into Fabric::ends
    int second = 0;
    double latency = 0;    // us
    double bandwidth = 0;  // MB/s, in the slower direction
    bool slow = false;
};

struct Fabric {
    std::vector<std::string> ends;
    std::vector<Link> links;
    double typical_latency = 0;
    double typical_bandwidth = 0;
};

// Where the figures came from.
struct Setting {
    std::string mpi;
    int ranks = 0;
    std::string first_host;
    std::string last_host;
    bool engine_loaded = false;  // tells our components from the stock one of the same name
};

}  // namespace openib::perftest
