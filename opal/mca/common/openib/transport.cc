#include "opal/mca/common/openib/transport.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace openib {
namespace {

constexpr const char* kNeighbourHint =
    "ranks on one host talk through the adapter, which is slower than shared memory";

Transport under_mtl(const ChosenComponents& chosen) {
    Transport transport{.layer = "mtl", .description = "openib MTL"};
    if (!chosen.has_neighbours) return transport;
    if (!chosen.mtl_uses_shared_memory) {
        transport.hint = fmt::format("{}; set mtl_openib_shared_memory to 1", kNeighbourHint);
    } else if (!chosen.shared_memory_btl_runs) {
        transport.hint = fmt::format("{}; add {} to btl", kNeighbourHint, chosen.shared_memory_btl);
    } else {
        transport.other_btls = chosen.shared_memory_btl;
        transport.description += fmt::format(", and {} within the host", transport.other_btls);
    }
    return transport;
}

Transport under_ob1(const ChosenComponents& chosen) {
    std::set<std::string> others = chosen.btls_with_peers;
    const bool has_peers = others.erase("openib") != 0;
    Transport transport{.layer = "btl",
                        .other_btls = fmt::format("{}", fmt::join(others, ",")),
                        .description = "openib BTL"};
    std::string within_host;
    for (const std::string& name : {chosen.shared_memory_btl, std::string("smcuda")})
        if (others.erase(name) != 0) within_host = name;
    if (!has_peers && !others.empty()) {
        transport.layer = "other";
        transport.description = fmt::format("pml ob1, btl {}", fmt::join(others, " and "));
        transport.hint =
            "openib carried no messages: it has no path to these peers, or another BTL outranks it";
    } else if (!others.empty()) {
        transport.description += fmt::format(", and {} to some peers", fmt::join(others, " and "));
    }
    if (!within_host.empty()) {
        transport.description += fmt::format(", and {} within the host", within_host);
    } else if (has_peers && chosen.has_neighbours) {
        transport.hint = fmt::format("{}; add {} to btl", kNeighbourHint, chosen.shared_memory_btl);
    }
    return transport;
}

Transport under_another(const ChosenComponents& chosen) {
    return {.description = "pml " + chosen.pml + (chosen.mtl.empty() ? "" : ", mtl " + chosen.mtl),
            .hint = "openib carried no messages; openib_info says why, and openib_run selects it"};
}

}  // namespace

Transport name_transport(const ChosenComponents& chosen) {
    Transport transport = chosen.mtl == "openib" ? under_mtl(chosen)
                          : chosen.pml == "ob1"  ? under_ob1(chosen)
                                                 : under_another(chosen);
    transport.pml = chosen.pml;
    transport.mtl = chosen.mtl;
    return transport;
}

}  // namespace openib
