#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "opal/mca/common/openib/perftest_interface.h"
#include "opal/mca/common/openib/transport.h"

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

constexpr size_t kMostRails = 4;

struct Port {
    std::string name;
    std::string link_layer;
    int megabits = 0;
    bool active = false;
};

// A host, or with --per-rank a rank.
struct End {
    int active_ports() const { return int(std::ranges::count_if(ports, &Port::active)); }
    bool uses_openib() const { return layer != "other"; }

    std::string name;
    std::string host;
    int rank = 0;
    std::string layer;            // as in Transport
    std::string other_transport;  // for what the engine does not carry
    bool has_other_network = false;
    int max_rails = 0;
    std::vector<Port> ports;
};

struct Rail {
    enum State : int { kSound, kSlow, kDead };

    int first_port = 0;  // indices into End::ports
    int second_port = 0;
    State state = kSound;
    double bandwidth = 0;  // MB/s alone, in the slower direction
    double slowdown = 1;   // beside the link's best rail
};

struct Link {
    std::span<Rail> rails() { return {all_rails.data(), rail_count}; }
    std::span<const Rail> rails() const { return {all_rails.data(), rail_count}; }
    bool has_rail(Rail::State state) const {
        return std::ranges::count(rails(), state, &Rail::state) != 0;
    }
    bool has_bad_rail() const { return has_rail(Rail::kDead) || has_rail(Rail::kSlow); }
    // Otherwise it has no figures.
    bool works() const { return path == PathTest::kWorks; }
    std::pair<int, int> ends() const { return {first, second}; }

    int first = 0;  // indices into Fabric::ends
    int second = 0;
    PathTest path = PathTest::kWorks;
    double latency = 0;    // us
    double bandwidth = 0;  // MB/s, in the slower direction
    bool slow = false;
    bool was_disturbed = false;  // its last test shared the processors with other work
    bool over_openib = false;
    size_t rail_count = 0;
    std::array<Rail, kMostRails> all_rails{};
};

struct Fabric {
    std::string transport_of(const Link& link) const {
        const End& end = ends[link.first];
        if (!link.works()) return "none";
        if (!link.over_openib) return end.other_transport;
        return end.layer == "mtl" ? "openib MTL" : "openib BTL";
    }

    std::vector<End> ends;
    std::vector<Link> links{};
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
    Transport transport{};       // rank 0's
};

}  // namespace openib::perftest
