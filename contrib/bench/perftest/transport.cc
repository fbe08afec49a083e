#include "contrib/bench/perftest/transport.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>
#include <unistd.h>

#include <map>
#include <set>
#include <string_view>

#include "contrib/tools/top/ranks.h"

namespace openib::perftest {
namespace {

// Open MPI withdraws a component's variables when it closes the component.
std::map<std::string, std::set<std::string>> open_components() {
    std::map<std::string, std::set<std::string>> by_framework;
    int ignored = 0;
    int count = 0;
    if (MPI_T_init_thread(MPI_THREAD_SINGLE, &ignored) != MPI_SUCCESS) return by_framework;
    MPI_T_cvar_get_num(&count);
    for (int index = 0; index < count; ++index) {
        std::array<char, 256> buffer{};
        int length = buffer.size();
        if (MPI_T_cvar_get_info(index, buffer.data(), &length, nullptr, nullptr, nullptr, nullptr,
                                nullptr, nullptr, nullptr) != MPI_SUCCESS)
            continue;
        const std::string name = buffer.data();
        if (name == "pml_cm_free_list_num") by_framework["pml"].insert("cm");  // has no priority
        const size_t first = name.find('_');
        const size_t last = name.rfind('_');
        const std::string_view setting = std::string_view(name).substr(last + 1);
        if (first != last && name.find('_', first + 1) == last &&
            setting == (name.starts_with("btl_") ? "exclusivity" : "priority"))
            by_framework[name.substr(0, first)].insert(name.substr(first + 1, last - first - 1));
    }
    MPI_T_finalize();
    return by_framework;
}

}  // namespace

EngineView view_engine(int peer) {
    using namespace top;
    const Json rank = read_rank(getpid(), Selection{}.most_rows);
    EngineView view{.has_mtl = rank.contains("posted"),
                    .max_rails = int(integer(rank, "max_rails"))};
    // The engine keeps a link free for other peers, so a small cap allows fewer rails.
    if (const int cap = int(integer(member(rank, "counters"), "link_cap")); cap != 0)
        view.max_rails = std::min(view.max_rails, cap - 1);
    for (const Json& port : rows(rank, "ports")) {
        if (view.ports.size() < kMostRails)
            view.port_bytes.at(view.ports.size()) = double(integer(port, "bytes"));
        view.ports.push_back({string(port, "name"), string(port, "link_layer"),
                              int(integer(port, "megabits")), member(port, "active") == true});
    }
    for (const Json& row : rows(rank, "peers")) {
        if (integer(row, "rank") != peer || member(row, "job") != member(rank, "job")) continue;
        view.sent_to_peer = integer(row, "sent");
        for (const Json& link : rows(row, "links")) {
            if (string(link, "state") == "ready")
                view.links_to_peer.push_back({string(link, "port"), string(link, "remote_port")});
        }
    }
    return view;
}

std::string other_components(bool has_engine) {
    auto open = open_components();
    const std::set<std::string>& pmls = open["pml"];
    std::string text = fmt::format("pml {}", fmt::join(pmls, " or "));
    if (!pmls.contains("ob1") && !pmls.contains("cm")) return text;
    // Under our MTL, what the engine does not carry goes through the shared-memory BTL.
    const char* framework = pmls.contains("cm") && !has_engine ? "mtl" : "btl";
    std::set<std::string>& names = open[framework];
    names.erase("self");
    if (names.erase("openib") != 0 && !has_engine) names.insert("stock openib");
    return fmt::format("{}, {} {}", text, framework, fmt::join(names, " or "));
}

}  // namespace openib::perftest
