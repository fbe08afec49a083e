#include "opal/mca/common/openib/parameters.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "btl_openib/base/text.h"
#include "btl_openib/gpu/kernel_support.h"
#include "opal/mca/common/openib/host_log.h"
#include "opal/mca/common/openib/misspellings.h"
#include "opal/mca/common/openib/parameter_table.h"
#include "opal/mca/common/openib/parameter_values.h"
#include "opal/mca/common/openib/pmix_directory.h"

namespace openib {
namespace {

int find_variable(const std::string& name) {
    return mca_base_var_find("opal", "btl", "openib", name.c_str());
}

// All are registered as text: Open MPI's own conversion takes "4x" for 4 and "ten" for 0.
int register_text(const std::string& name, const std::string& help, const std::string& initial,
                  mca_base_var_info_lvl_t level) {
    // Open MPI owns each string, and writes to these slots until its own end.
    static auto& slots = *new std::map<std::string, char*>;
    if (find_variable(name) >= 0) return -1;
    char*& slot = slots[name];
    slot = initial.empty() ? nullptr : const_cast<char*>(initial.c_str());
    return mca_base_var_register("opal", "btl", "openib", name.c_str(), help.c_str(),
                                 MCA_BASE_VAR_TYPE_STRING, nullptr, 0, mca_base_var_flag_t{}, level,
                                 MCA_BASE_VAR_SCOPE_READONLY, static_cast<void*>(&slot));
}

void register_synonym(int original, const char* framework, const char* component,
                      const char* name) {
    mca_base_var_register_synonym(original, "opal", framework, component, name,
                                  mca_base_var_syn_flag_t{});
}

void register_constant(const char* name, const char* help, bool* value) {
    mca_base_var_register("opal", "btl", "openib", name, help, MCA_BASE_VAR_TYPE_BOOL, nullptr, 0,
                          MCA_BASE_VAR_FLAG_DEFAULT_ONLY, OPAL_INFO_LVL_9,
                          MCA_BASE_VAR_SCOPE_CONSTANT, value);
}

std::string text_of(const std::string& name) {
    const int index = find_variable(name);
    const mca_base_var_t* variable = nullptr;
    // A CUDA build of Open MPI registers the cuda_* limits itself, as numbers.
    if (index < 0 || mca_base_var_get(index, &variable) != OPAL_SUCCESS ||
        variable->mbv_type != MCA_BASE_VAR_TYPE_STRING) {
        return {};
    }
    const char* text = variable->mbv_storage->stringval;
    return text != nullptr ? text : "";
}

// The narrowest of KIND_dev, KIND_dev:port and KIND_dev:port:lid; 0 counts as unset.
std::optional<uint32_t> rating_of(const char* kind, const CardPort& port) {
    std::optional<uint32_t> rating;
    for (const std::string& scope : {port.name.substr(0, port.name.rfind(':')), port.name,
                                     fmt::format("{}:{}", port.name, port.lid)}) {
        const std::string name = fmt::format("{}_{}", kind, scope);
        register_text(name, fmt::format("The {} of {}", kind, scope), "", OPAL_INFO_LVL_9);
        read_value(name, text_of(name), [&](std::string_view text) {
            if (const int64_t value = read_number(text, 0, UINT32_MAX)) rating = value;
        });
    }
    return rating;
}

bool includes_openib(const mca_base_framework_t& framework) {
    const char* selection = framework.framework_selection;
    if (selection == nullptr || trim(selection).starts_with('^')) return false;
    const auto names = split_list(selection);
    return std::find(names.begin(), names.end(), "openib") != names.end();
}

std::vector<std::string> registered_names() {
    std::vector<std::string> names;
    for (int index = 0; index < mca_base_var_get_count(); ++index) {
        const mca_base_var_t* variable = nullptr;
        if (mca_base_var_get(index, &variable) == OPAL_SUCCESS)
            names.emplace_back(variable->mbv_full_name);
    }
    return names;
}

// A rank that has died is then as silent as one that is stopped, and nothing would end the wait.
// Slurm ends a step when it loses a PMIx client; on PMI it need not.
bool job_may_outlive_a_rank() {
    if (!name_service_is_available() && !runs_on_slurm_pmix()) return true;
    const char* recovery = getenv("OMPI_MCA_orte_enable_recovery");
    return ulfm_enabled() || (recovery != nullptr && parse_boolean(recovery).value_or(true));
}

// ompi_info shows level 1 unless it is asked for more.
mca_base_var_info_lvl_t level_of(const Parameter& parameter) {
    constexpr std::array kBasic = {"if_include", "if_exclude", "ipaddr_include", "ipaddr_exclude",
                                   "gid_index",  "pkey",       "summary",        "verbose"};
    if (std::ranges::count(kBasic, parameter.name) != 0) return OPAL_INFO_LVL_1;
    return parameter.has_effect ? OPAL_INFO_LVL_4 : OPAL_INFO_LVL_9;
}

// Open MPI's own registration cache turns the default into 1 when another BTL starts one.
bool user_set_leave_pinned() {
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    mca_base_var_get_value(mca_base_var_find("ompi", "mpi", nullptr, "leave_pinned"), nullptr,
                           &source, nullptr);
    return opal_leave_pinned > 0 && source != MCA_BASE_VAR_SOURCE_DEFAULT;
}

// The answer can cost a search of the kernel's configuration, which ranks without a GPU are spared.
bool has_driver_for_gpudirect() {
    const bool is_rank = ompi_mpi_state != OMPI_MPI_STATE_NOT_INITIALIZED;
    return (!is_rank || buffers_may_be_on_devices()) &&
           gpu::has_gpudirect_driver(std::string(bare_value(text_of("gpu_kernel_config_file"))));
}

}  // namespace

void register_parameters(const mca_base_component_t* /*component*/) {
    for (const Parameter& parameter : parameter_table()) {
        const int index =
            register_text(parameter.name, parameter.help, parameter.initial, level_of(parameter));
        if (index < 0) continue;
        if (!parameter.synonym.empty()) {
            register_synonym(index, "btl", "openib", parameter.synonym.c_str());
        }
        if (parameter.name == "want_fork_support") {
            register_synonym(index, "opal_common", "verbs", "want_fork_support");
        }
    }
    static bool yes = true;
    static bool cuda_gdr = kBuiltWithCuda && OMPI_MAJOR_VERSION > 4;
    static bool driver_gdr = has_driver_for_gpudirect();
    register_constant("have_fork_support", "Read-only: a process may fork", &yes);
    register_constant("have_cuda_gdr", "Read-only: built with GPUDirect for CUDA", &cuda_gdr);
    register_constant("have_driver_gdr", "Read-only: a driver for GPUDirect is loaded",
                      &driver_gdr);
}

Settings read_settings() {
    Reading reading = read_parameters(text_of);
    HostLog log;
    for (const std::string& notice : reading.notices) log.report(notice, notice);

    Config& engine = reading.settings.engine;
    if (opal_leave_pinned == 0) engine.cache_registrations = false;
    reading.settings.cache_mode =
        CacheMode::choose(engine.cache_registrations, user_set_leave_pinned());
    engine.carriers.has_name_service = name_service_is_available();
    if (!engine.carriers.has_name_service) engine.carriers.name_service_priority = 0;
    if (job_may_outlive_a_rank()) engine.wait_for_stopped = false;
    return reading.settings;
}

void report_misspellings() {
    if (opal_process_info.my_local_rank != 0) return;
    const auto names = names_set_by_user(parameter_files());
    for (const std::string& notice : find_misspellings(names, registered_names()))
        HostLog().report(notice, notice);
}

void read_port_ratings(const Card& card, Settings& settings) {
    bool rated = false;
    uint64_t megabits = 0;
    size_t rails = 0;
    for (const CardPort& port : card.ports) {
        if (const auto latency = rating_of("latency", port)) {
            settings.latency = std::min(*latency, settings.latency.value_or(*latency));
        }
        const auto bandwidth = rating_of("bandwidth", port);
        rated = rated || bandwidth.has_value();
        if (rails++ < settings.engine.max_rails) megabits += bandwidth.value_or(port.megabits);
    }
    if (rated) settings.bandwidth = std::min<uint64_t>(megabits, UINT32_MAX);
}

bool btl_was_requested() { return includes_openib(opal_btl_base_framework); }
bool mtl_was_requested() { return includes_openib(ompi_mtl_base_framework); }

bool verbose_was_requested() {
    const auto is_on = [](const char* name) {
        return parse_boolean(bare_value(text_of(name))).value_or(false);
    };
    return is_on("verbose") || is_on("memory_registration_verbose");
}

}  // namespace openib
