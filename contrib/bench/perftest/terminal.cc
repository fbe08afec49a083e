#include "contrib/bench/perftest/terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "contrib/bench/perftest/rails.h"
#include "contrib/bench/perftest/slow_links.h"

namespace openib::perftest {
namespace {

// The symbols carry the map by themselves in a log file; colour only adds to them.
struct Shade {
    double from_slowdown;
    char symbol;
    int background;  // of xterm's 256
};
constexpr std::array<Shade, 5> kShades{
    {{0, '.', 71}, {1.25, '-', 149}, {1.5, '+', 221}, {2, '*', 208}, {4, '#', 160}}};
constexpr Shade kUnreachable{0, 'X', 201};
constexpr size_t kColumnsPerLabel = 5;

// mpirun gives its ranks a terminal even when its own output goes to a file, so ask the parent too.
bool at_terminal() {
    std::error_code unreadable;
    const std::string output =
        std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", getppid()), unreadable);
    return isatty(STDOUT_FILENO) != 0 &&
           (output.starts_with("/dev/pts/") || output.starts_with("/dev/tty"));
}

std::string paint(const Shade& shade) {
    static const bool colour = std::getenv("NO_COLOR") == nullptr &&
                               (std::getenv("FORCE_COLOR") != nullptr || at_terminal());
    if (!colour) return {shade.symbol, ' '};
    return fmt::format("\033[30;48;5;{}m{} \033[0m", shade.background, shade.symbol);
}

const Shade& shade_of(double slowdown) {
    return *std::find_if(kShades.rbegin(), kShades.rend(),
                         [&](const Shade& shade) { return slowdown >= shade.from_slowdown; });
}

std::string name_of(const Fabric& fabric, size_t end) { return fabric.ends[end].name; }

void print_heat_map(const Fabric& fabric) {
    const size_t count = fabric.ends.size();
    std::vector<const Shade*> cells(count * count);
    for (const Link& link : fabric.links) {
        cells[link.first * count + link.second] = cells[link.second * count + link.first] =
            link.works() ? &shade_of(slowdown(fabric, link)) : &kUnreachable;
    }
    size_t width = 0;
    for (size_t end = 0; end < count; ++end) width = std::max(width, name_of(fabric, end).size());

    fmt::print("{:{}} {:4} ", "", width, "");
    for (size_t column = 0; column < count; column += kColumnsPerLabel) {
        fmt::print("{:<{}}", column, 2 * kColumnsPerLabel);
    }
    for (size_t row = 0; row < count; ++row) {
        fmt::print("\n{:{}} {:4} ", name_of(fabric, row), width, row);
        for (size_t column = 0; column < count; ++column) {
            const Shade* shade = cells[row * count + column];
            fmt::print("{}", shade != nullptr ? paint(*shade) : "  ");
        }
    }
    fmt::print("\n\nTimes slower than typical:  {}under {}", paint(kShades[0]),
               kShades[1].from_slowdown);
    for (size_t i = 1; i < kShades.size(); ++i) {
        fmt::print("  {}from {}", paint(kShades[i]), kShades[i].from_slowdown);
    }
    fmt::print("  {}no path\n\n", paint(kUnreachable));
}

void print_slow_links(const Fabric& fabric) {
    std::vector<Link> slow;
    std::copy_if(fabric.links.begin(), fabric.links.end(), std::back_inserter(slow),
                 [](const Link& link) { return link.slow; });
    std::sort(slow.begin(), slow.end(), [&](const Link& a, const Link& b) {
        return slowdown(fabric, a) > slowdown(fabric, b);
    });
    std::vector<size_t> working_links_of(fabric.ends.size());
    for (const Link& link : fabric.links) {
        working_links_of[link.first] += size_t(link.works());
        working_links_of[link.second] += size_t(link.works());
    }
    std::vector<size_t> slow_links_of(fabric.ends.size());
    for (const Link& link : slow) {
        fmt::print("Slow link: {} - {}: {:.2f} us, {:.0f} MB/s, {:.1f} times slower\n",
                   name_of(fabric, link.first), name_of(fabric, link.second), link.latency,
                   link.bandwidth, slowdown(fabric, link));
        ++slow_links_of[link.first];
        ++slow_links_of[link.second];
    }
    for (size_t end = 0; end < fabric.ends.size(); ++end) {
        if (slow_links_of[end] < std::max<size_t>(working_links_of[end], 2)) continue;
        fmt::print("Every link of {} is slow: check its adapter, cable and load.\n",
                   name_of(fabric, end));
    }
    if (slow.empty())
        fmt::print("No slow link among {}.\n", std::ranges::count_if(fabric.links, &Link::works));
}

void print_transports(const Fabric& fabric) {
    std::map<std::string, size_t> links_on;
    for (const Link& link : fabric.links) {
        if (link.works())
            ++links_on[fabric.transport_of(link) + (link.over_openib ? "" : " (NOT openib)")];
    }
    for (const auto& [transport, count] : links_on)
        fmt::print("Transport: {}, on {} of {} links\n", transport, count, fabric.links.size());
}

void print_hint(const Transport& transport) {
    if (!transport.hint.empty()) fmt::print("Hint: {}.\n", transport.hint);
}

// A host that reaches no other has one line, and not one for each link.
void print_missing_paths(const Fabric& fabric) {
    std::vector<bool> is_cut_off(fabric.ends.size(), true);
    for (const Link& link : fabric.links) {
        if (link.works() && fabric.ends[link.first].host != fabric.ends[link.second].host)
            is_cut_off[link.first] = is_cut_off[link.second] = false;
    }
    const bool some_work = std::ranges::count(is_cut_off, false) != 0;
    const int usual = usual_port_count(fabric);
    std::vector<bool> is_named(fabric.ends.size(), true);
    for (size_t end = 0; end < fabric.ends.size(); ++end) {
        if (lacks_any_port(fabric.ends[end], usual)) {
            fmt::print("No usable port: {}. Run openib_info there.\n", name_of(fabric, end));
        } else if (is_cut_off[end] && some_work) {
            fmt::print("Unreachable: {} has no working path to any other host.\n",
                       name_of(fabric, end));
        } else {
            is_named[end] = false;
        }
    }
    for (const Link& link : fabric.links) {
        if (link.works() || is_named[link.first] || is_named[link.second]) continue;
        fmt::print("No path: {} - {}: {}.\n", name_of(fabric, link.first),
                   name_of(fabric, link.second),
                   link.path == PathTest::kNoAnswer ? "their ports do not answer each other"
                                                    : "no two of their ports can be joined");
    }
}

std::string name_port(const Fabric& fabric, int end, int index) {
    const Port& port = fabric.ends[end].ports[index];
    return fmt::format("{} {} ({:g} Gb/s)", name_of(fabric, end), port.name, port.megabits / 1e3);
}

// A bad port has a bad rail to every host, and one line says that.
void print_bad_rails(const Fabric& fabric) {
    const std::vector<std::pair<int, int>> bad_ports = find_bad_ports(fabric);
    for (const auto& [end, port] : bad_ports) {
        fmt::print("Bad port: {}: all its rails are dead or slow.\n", name_port(fabric, end, port));
    }
    const auto is_named = [&](int end, int port) {
        return std::ranges::binary_search(bad_ports, std::pair(end, port));
    };
    size_t rails = 0;
    size_t sound = 0;
    for (const Link& link : fabric.links) {
        for (const Rail& rail : link.rails()) {
            ++rails;
            sound += size_t(rail.state == Rail::kSound);
            if (rail.state == Rail::kSound || is_named(link.first, rail.first_port) ||
                is_named(link.second, rail.second_port))
                continue;
            const std::string ports = name_port(fabric, link.first, rail.first_port) + " - " +
                                      name_port(fabric, link.second, rail.second_port);
            if (rail.state == Rail::kDead) {
                fmt::print("Dead rail: {}: it does not connect\n", ports);
            } else {
                fmt::print("Slow rail: {}: {:.0f} MB/s alone, {:.1f} times slower than the best\n",
                           ports, rail.bandwidth, rail.slowdown);
            }
        }
    }
    const int usual = usual_port_count(fabric);
    for (size_t end = 0; end < fabric.ends.size(); ++end) {
        const int active = fabric.ends[end].active_ports();
        if (active >= usual || active == 0) continue;
        fmt::print("Missing port: {} uses {}, and others use {}. Run openib_info there.\n",
                   name_of(fabric, end), active, usual);
    }
    if (rails != 0) fmt::print("Sound rails: {} of {}.\n", sound, rails);
}

}  // namespace

void FigureTable::print(const Figure& figure) {
    if (figure.quantity != current_) {
        current_ = figure.quantity;
        fmt::print("\n{}\n{:>12} {:>14}\n", current_->title, current_->parameter, current_->unit);
    }
    fmt::print("{:>12} {:>14.2f}\n", figure.parameter, figure.value);
    std::fflush(stdout);
}

void print_setting(const Setting& setting) {
    fmt::print("{}: rank 0 on {}, rank {} on {}\n", setting.mpi, setting.first_host,
               setting.ranks - 1, setting.last_host);
    fmt::print("Transport: {}{}\n", setting.transport.description,
               setting.transport.is_openib() ? "" : " (NOT openib)");
    print_hint(setting.transport);
}

void print_fabric(const Setting& setting, const Fabric& fabric) {
    print_transports(fabric);
    print_hint(setting.transport);
    const auto working = std::ranges::count_if(fabric.links, &Link::works);
    if (working != 0) {
        fmt::print("Typical link: {:.2f} us at 8 bytes, {:.0f} MB/s at 1 MiB\n\n",
                   fabric.typical_latency, fabric.typical_bandwidth);
    }
    if (working == 1) {
        const Link& only = *std::ranges::find_if(fabric.links, &Link::works);
        fmt::print("{} - {} is the only link, so there is none to compare it with.\n",
                   name_of(fabric, only.first), name_of(fabric, only.second));
    } else if (working > 1) {
        print_heat_map(fabric);
        print_slow_links(fabric);
    }
    print_missing_paths(fabric);
    print_bad_rails(fabric);
}

void print_progress(const char* activity, size_t done, size_t total) {
    const bool overwrite = at_terminal() && done < total;
    fmt::print(stderr, "{} {} of {} links{}", activity, done, total, overwrite ? '\r' : '\n');
}

}  // namespace openib::perftest
