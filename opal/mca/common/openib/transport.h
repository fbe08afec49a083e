// What carries a process's messages, as the summary and the tools name it.
#pragma once

#include <array>
#include <set>
#include <string>
#include <utility>

namespace openib {

struct Transport {
    bool is_openib() const { return layer != "other"; }

    std::string layer = "other";  // or "mtl" or "btl", for openib's
    std::string pml{};
    std::string mtl{};         // under pml/cm
    std::string other_btls{};  // those that carry peers, with commas
    std::string description = "not yet chosen";
    std::string hint{};  // empty unless the user could do better
};

// The keys of the object `transport` in every JSON that has one.
inline constexpr auto kTransportFields =
    std::to_array<std::pair<const char*, std::string Transport::*>>({
        {"layer", &Transport::layer},
        {"pml", &Transport::pml},
        {"mtl", &Transport::mtl},
        {"other_btls", &Transport::other_btls},
        {"description", &Transport::description},
        {"hint", &Transport::hint},
    });

template <class Json>
Json transport_as(const Transport& transport) {
    Json object;
    for (const auto& [key, field] : kTransportFields) object[key] = transport.*field;
    return object;
}

// What Open MPI has chosen, in a process whose engine runs.
struct ChosenComponents {
    std::string pml{};
    std::string mtl{};
    std::set<std::string> btls_with_peers{};  // under pml/ob1, without self
    std::string shared_memory_btl{};          // this series' name for it
    bool shared_memory_btl_runs = false;
    bool mtl_uses_shared_memory = true;
    bool has_neighbours = false;  // ranks of its job on its host
};

Transport name_transport(const ChosenComponents& chosen);

}  // namespace openib
