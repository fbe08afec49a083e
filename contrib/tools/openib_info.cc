// Lists the machine's RDMA ports, and whether a job would use each.
#include "contrib/tools/openib_info.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <map>
#include <sstream>

#include "btl_openib/base/error.h"
#include "btl_openib/base/host_name.h"
#include "btl_openib/base/text.h"
#include "contrib/tools/mca_settings.h"
#include "opal/mca/common/openib/parameter_table.h"

namespace openib {
namespace {

enum ExitStatus { kUsable = 0, kNothingUsable = 1, kBadInput = 2 };

constexpr std::array kOptionParameters = {
    "if_include", "if_exclude", "ipaddr_include", "ipaddr_exclude",     "gid_index",
    "pkey",       "mtu",        "device_type",    "device_param_files", "max_btls"};

// An option replaces what Open MPI would give the parameter.
void add_parameters(CLI::App& app, std::map<std::string, std::string>& values) {
    for (const Parameter& parameter : parameter_table()) {
        if (std::count(kOptionParameters.begin(), kOptionParameters.end(), parameter.name) == 0)
            continue;
        std::string option = "--" + parameter.name;
        std::replace(option.begin(), option.end(), '_', '-');
        app.add_option(option, values[parameter.full_name()], parameter.help);
    }
}

// Starts this command again, unless softhca is loaded already.
void preload_softhca(char** argv) {
    const auto program = std::filesystem::read_symlink("/proc/self/exe");
    const auto folder = (program.parent_path() / COMPONENTS_FROM_BIN).lexically_normal();
    const char* const library = "libsofthca.so";
    const auto append = [](const char* variable, const std::string& item) {
        const char* list = std::getenv(variable);
        setenv(variable, (list && *list ? list + (":" + item) : item).c_str(), 1);
    };
    const char* preloaded = std::getenv("LD_PRELOAD");
    if (preloaded && std::strstr(preloaded, library)) return;
    if (!std::filesystem::exists(folder / library)) {
        throw Error(fmt::format("{} is missing; install the Debian package openib-softhca",
                                (folder / library).string()));
    }
    append("LD_LIBRARY_PATH", folder);  // LD_PRELOAD would split the path at spaces
    append("LD_PRELOAD", library);
    execv(program.c_str(), argv);
    throw std::system_error(errno, std::generic_category(), program);
}

// A launcher mixes the output of its hosts, so there each line starts with the host's name.
void print_lines(FILE* to, std::string_view text) {
    const bool launched = std::getenv("PMIX_RANK") || std::getenv("SLURM_PROCID");
    const std::string prefix = launched ? own_host_name() + ": " : "";
    std::string lines;
    std::istringstream stream{std::string(text)};
    for (std::string line; std::getline(stream, line);) lines += prefix + line + '\n';
    std::fputs(lines.c_str(), to);
}

Report describe_choice(Choice choice, bool has_port) {
    constexpr std::array kLayers = {"mtl", "btl", "other", "by priority"};
    if (!has_port && choice.layer != Choice::kNeither) {
        choice.layer = Choice::kNeither;
        choice.reason = "no port is usable";
    }
    return {{"layer", kLayers.at(choice.layer)},
            {"named", choice.named()},
            {"description", choice.describe()}};
}

int run(int argc, char** argv) {
    CLI::App app("Lists the RDMA devices and ports, and whether openib would use each.");
    app.footer("OMPI_MCA_ variables and Open MPI's parameter files are honoured too.");
    bool json = false;
    app.add_flag("--json", json, "Print JSON");
    bool soft = false;
    app.add_flag("--soft", soft, "Show softhca, the software adapter of openib_run --soft");
    app.set_version_flag("--version", OPENIB_RELEASE);
    McaSettings mca = read_mca_settings();
    add_parameters(app, mca.values);
    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? kUsable : kBadInput;
    }

    if (soft) preload_softhca(argv);

    const Reading reading =
        read_parameters([&](const std::string& name) { return mca.values[name]; });
    Report report = survey_machine(reading.settings.engine);
    const CacheMode cache = CacheMode::choose(
        reading.settings.engine.cache_registrations && mca.leave_pinned != 0, mca.leave_pinned > 0);
    report["host"] = own_host_name();
    report["selection"] = describe_choice(mca.choice, report["usable"]);
    report["cache"] = {
        {"mode", cache.name()}, {"obstacle", cache.obstacle}, {"description", cache.describe()}};
    for (const std::string& notice : reading.notices) report["warnings"].push_back(notice);
    for (const std::string& notice : mca.misspellings) report["warnings"].push_back(notice);
    if (json)
        fmt::print("{}\n", report.dump(2, ' ', false, Report::error_handler_t::replace));
    else
        print_lines(stdout, format_report(report));
    return report["usable"] ? kUsable : kNothingUsable;
}

}  // namespace
}  // namespace openib

int main(int argc, char** argv) {
    try {
        return openib::run(argc, argv);
    } catch (const std::exception& error) {
        openib::print_lines(stderr, std::string("openib_info: ") + error.what());
        return openib::kBadInput;
    }
}
