#include "contrib/bench/perftest/transport.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "contrib/bench/perftest/job.h"
#include "contrib/tools/top/ranks.h"

namespace openib::perftest {
namespace {

// Open MPI withdraws a component's variables when it closes the component.
std::map<std::string, std::set<std::string>> open_components() {
    std::map<std::string, std::set<std::string>> by_framework;
    int ignored = 0;
    int count = 0;
    int level = 0;
    MPI_Query_thread(&level);  // Open MPI 4.1 makes the tool's level the program's
    if (MPI_T_init_thread(level, &ignored) != MPI_SUCCESS) return by_framework;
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

// Empty unless Open MPI has loaded it.
std::string path_of_libopenib() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        if (line.find("/libopenib.so") != std::string::npos) return line.substr(line.find('/'));
    }
    return {};
}

template <class Function>
Function* find_in_libopenib(const char* name) {
    static void* const library =
        engine_loaded() ? dlopen(path_of_libopenib().c_str(), RTLD_NOW | RTLD_NOLOAD) : nullptr;
    return reinterpret_cast<Function*>(library ? dlsym(library, name) : nullptr);
}
#define OPENIB_EXPORT(name) find_in_libopenib<decltype(name)>(#name)

std::optional<Transport> transport_named_by_openib() {
    auto* name = OPENIB_EXPORT(openib_perftest_transport);
    const char* text = name ? name() : nullptr;
    if (!text) return std::nullopt;
    const top::Json object = top::Json::parse(text);
    Transport transport;
    for (const auto& [key, field] : kTransportFields) transport.*field = top::string(object, key);
    return transport;
}

OtherComponents list_other_components() {
    auto open = open_components();
    const std::set<std::string>& pmls = open["pml"];
    const std::optional<Transport> named = transport_named_by_openib();
    Transport other{.pml = named ? named->pml : fmt::format("{}", fmt::join(pmls, " or "))};
    other.description = "pml " + other.pml;
    if (other.pml == "cm" && !(named && named->is_openib())) {
        other.mtl = named ? named->mtl : fmt::format("{}", fmt::join(open["mtl"], " or "));
        other.description += ", mtl " + other.mtl;
    }
    if (other.pml != "ob1" && !(named && named->is_openib())) return {other, true};

    std::set<std::string>& btls = open["btl"];
    btls.erase("self");
    if (OMPI_MAJOR_VERSION >= 5) btls.erase("vader");  // another name for sm
    if (btls.erase("openib") != 0 && !engine_loaded()) btls.insert("stock openib");
    other.other_btls = fmt::format("{}", fmt::join(btls, ","));
    other.description += btls.empty() ? ", and no BTL to another rank"
                                      : fmt::format(", btl {}", fmt::join(btls, " or "));
    for (const char* within_host : {"vader", "sm", "smcuda"}) btls.erase(within_host);
    return {other, other.pml == "ob1" && !btls.empty()};
}

}  // namespace

EngineView view_engine(int peer) {
    using namespace top;
    const Json rank = read_rank(getpid(), Selection{}.most_rows);
    EngineView view{.max_rails = int(integer(rank, "max_rails"))};
    // The engine keeps a link free for other peers, so a small cap allows fewer rails.
    if (const int cap = int(integer(member(rank, "counters"), "link_cap")); cap != 0)
        view.max_rails = std::min(view.max_rails, cap - 1);
    for (const Json& port : rows(rank, "ports")) {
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

bool engine_loaded() { return !path_of_libopenib().empty(); }

Transport find_transport() {
    const std::optional<Transport> named = transport_named_by_openib();
    return named ? *named : other_components().transport;
}

const OtherComponents& other_components() {
    static const OtherComponents found = list_other_components();
    return found;
}

std::vector<PathTest> try_openib_paths(const std::vector<int>& ranks) {
    std::vector<PathTest> results(ranks.size());
    if (!ranks.empty())
        OPENIB_EXPORT(openib_perftest_try_paths)(ranks.data(), ranks.size(), results.data());
    return results;
}

void use_only_port(int port) {
    auto* use_port = OPENIB_EXPORT(openib_perftest_use_port);
    if (!use_port) fail("libopenib.so is of another release; use that one's openib_perftest");
    use_port(port);
}

}  // namespace openib::perftest
