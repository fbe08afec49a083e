// openib_top: shows the ranks of a host, their links, and who waits for whom.
#include <fmt/format.h>
#include <unistd.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <climits>
#include <csignal>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/host_name.h"
#include "btl_openib/base/text.h"
#include "contrib/tools/top/gather.h"
#include "contrib/tools/top/live.h"
#include "contrib/tools/top/ports.h"
#include "contrib/tools/top/prometheus.h"
#include "contrib/tools/top/ranks.h"
#include "contrib/tools/top/screen.h"
#include "contrib/tools/top/wait_graph.h"
#include "contrib/tools/top/waits.h"

namespace openib::top {
namespace {

constexpr int kTrouble = 2;
constexpr size_t kPlainWidth = 80;
constexpr std::chrono::milliseconds kBetweenFirstLooks{250};

struct Options {
    Selection selection;
    double interval = 2;
    bool once = false;
    bool json = false;
    bool prometheus = false;
    bool local = false;
};

void declare_options(CLI::App& app, Options& options) {
    app.add_flag("-1,--once", options.once,
                 "Print one report; under mpirun or srun, for all hosts");
    auto* json = app.add_flag("--json", options.json, "Print one report as JSON");
    app.add_flag("--prometheus", options.prometheus, "Print one report as Prometheus metrics")
        ->excludes(json);
    app.add_option("-p,--pid", options.selection.ancestors,
                   "Only these processes and their descendants, such as an mpirun's")
        ->delimiter(',')
        ->check(CLI::Range(1, INT_MAX));
    app.add_option("-d,--interval", options.interval, "Seconds between updates (2)")
        ->check(CLI::Range(0.1, 3600.0));
    app.add_option("--rows", options.selection.most_rows,
                   "Most peers, receives and so on to list for each rank (256)")
        ->check(CLI::Range(1, 65536));
    app.add_flag("--local", options.local, "Report on this host alone, even under a launcher");
    app.set_version_flag("--version", PACKAGE_STRING);
}

// Each look is compared with the one before, which tells a blocked rank from a busy one.
class HostWatch {
public:
    explicit HostWatch(const Options& options)
        : selection_(options.selection), explains_waits_(!options.prometheus) {}

    Json look() {
        Json ranks = read_ranks(selection_);
        if (earlier_.is_null() && explains_waits_ && has_open_requests(ranks)) {
            std::this_thread::sleep_for(kBetweenFirstLooks);
            earlier_ = std::exchange(ranks, read_ranks(selection_));
        }
        mark_still_ranks(ranks, earlier_);
        earlier_ = ranks;
        return {{"host", own_host_name()}, {"ports", read_ports()}, {"ranks", std::move(ranks)}};
    }

private:
    const Selection selection_;
    const bool explains_waits_;
    Json earlier_;
};

Json report_of(Json hosts) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    Json waits = find_waits(hosts);
    return {{"unix_ms", std::chrono::duration_cast<std::chrono::milliseconds>(now).count()},
            {"uptime", std::chrono::duration<double>(Clock::now().time_since_epoch()).count()},
            {"hosts", std::move(hosts)},
            {"waits", std::move(waits)}};
}

void print_once(const Json& report, const Options& options) {
    if (options.json) {
        fmt::print("{}\n", report.dump(-1, ' ', true, Json::error_handler_t::replace));
    } else if (options.prometheus) {
        fmt::print("{}", format_prometheus(report));
    } else {
        for (const Line& line : draw(report, nullptr, View::kEverything, kPlainWidth))
            fmt::print("{}\n", line.text);
    }
    if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "stdout");
}

int run(int argc, char** argv) {
    Options options;
    CLI::App app("Shows this host's ranks that use openib, their links, and who waits for whom.",
                 "openib_top");
    declare_options(app, options);
    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? 0 : kTrouble;
    }
    HostWatch watch(options);
    const auto look = [&] { return watch.look(); };
    const auto local_report = [&] { return report_of(Json::array({look()})); };
    const bool once = options.once || options.json || options.prometheus ||
                      isatty(STDIN_FILENO) == 0 || isatty(STDOUT_FILENO) == 0;
    if (once && has_launcher() && !options.local) {
        Json hosts = gather(look);
        if (!hosts.is_null()) print_once(report_of(std::move(hosts)), options);
        return 0;
    }
    for (const pid_t process : options.selection.ancestors) {
        if (kill(process, 0) != 0 && errno == ESRCH)
            throw std::runtime_error(fmt::format("--pid: there is no process {}", process));
    }
    if (once) {
        print_once(local_report(), options);
    } else {
        show_live(local_report, std::chrono::milliseconds(std::lround(options.interval * 1000)));
    }
    return 0;
}

}  // namespace
}  // namespace openib::top

int main(int argc, char** argv) try {
    return openib::top::run(argc, argv);
} catch (const std::exception& error) {
    std::fprintf(stderr, "openib_top: %s\n", openib::printable(error.what()).c_str());
    return openib::top::kTrouble;
}
