// Lists the machine's RDMA ports, and whether a job would use each.
#include "contrib/tools/openib_info.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "opal/mca/common/openib/parameter_table.h"

namespace openib {
namespace {

enum ExitStatus { kUsable = 0, kNothingUsable = 1, kBadInput = 2 };

constexpr std::array kOptionParameters = {
    "if_include", "if_exclude", "ipaddr_include", "ipaddr_exclude",     "gid_index",
    "pkey",       "mtu",        "device_type",    "device_param_files", "max_btls"};

std::string variable_value(const std::string& parameter) {
    const char* value = std::getenv(("OMPI_MCA_btl_openib_" + parameter).c_str());
    return value ? value : "";
}

// Each parameter's text, by name: its variable's, until an option replaces it.
using Values = std::map<std::string, std::string>;

void add_parameters(CLI::App& app, Values& values) {
    for (const Parameter& parameter : parameter_table()) {
        std::string& value = values[parameter.name] = variable_value(parameter.name);
        if (value.empty() && !parameter.synonym.empty()) value = variable_value(parameter.synonym);
        if (std::count(kOptionParameters.begin(), kOptionParameters.end(), parameter.name) == 0)
            continue;
        std::string option = "--" + parameter.name;
        std::replace(option.begin(), option.end(), '_', '-');
        app.add_option(option, value, parameter.help);
    }
}

int run(int argc, char** argv) {
    CLI::App app("Lists the RDMA devices and ports, and whether openib would use each.");
    app.footer("Every OMPI_MCA_btl_openib_ variable is honoured too.");
    bool json = false;
    app.add_flag("--json", json, "Print JSON");
    app.set_version_flag("--version", PACKAGE_STRING);
    Values values;
    add_parameters(app, values);
    try {
        app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
        return app.exit(error) == 0 ? kUsable : kBadInput;
    }

    const Reading reading = read_parameters([&](const std::string& name) { return values[name]; });
    Report report = survey_machine(reading.settings.engine);
    for (const std::string& notice : reading.notices) report["warnings"].push_back(notice);
    if (json)
        fmt::print("{}\n", report.dump(2, ' ', false, Report::error_handler_t::replace));
    else
        fmt::print("{}", format_report(report));
    return report["usable"] ? kUsable : kNothingUsable;
}

}  // namespace
}  // namespace openib

int main(int argc, char** argv) {
    try {
        return openib::run(argc, argv);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "openib_info: %s\n", error.what());
        return openib::kBadInput;
    }
}
