#include "opal/mca/common/openib/parameters.h"

#include <fmt/format.h>

#include <algorithm>

#include "btl_openib/base/text.h"
#include "btl_openib/gpu/kernel_support.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/host_log.h"
#include "opal/mca/common/openib/parameter_table.h"
#include "opal/mca/common/openib/parameter_values.h"
#include "opal/mca/common/openib/pmix_directory.h"
#include "opal/mca/common/openib/variables.h"

namespace openib {
namespace {

void register_constant(const char* name, const char* help, bool* value) {
    mca_base_var_register("opal", "btl", "openib", name, help, MCA_BASE_VAR_TYPE_BOOL, nullptr, 0,
                          MCA_BASE_VAR_FLAG_DEFAULT_ONLY, OPAL_INFO_LVL_9,
                          MCA_BASE_VAR_SCOPE_CONSTANT, value);
}

// The narrowest of KIND_dev, KIND_dev:port and KIND_dev:port:lid; 0 counts as unset.
std::optional<uint32_t> rating_of(const char* kind, const CardPort& port) {
    std::optional<uint32_t> rating;
    for (const std::string& scope : {port.name.substr(0, port.name.rfind(':')), port.name,
                                     fmt::format("{}:{}", port.name, port.lid)}) {
        Parameter parameter{};
        parameter.framework = "btl";
        parameter.name = fmt::format("{}_{}", kind, scope);
        parameter.help = fmt::format("The {} of {}", kind, scope);
        register_variable(parameter);
        const std::string name = parameter.full_name();
        read_value(name, variable_text(name), [&](std::string_view text) {
            if (const int64_t value = read_number(text, 0, UINT32_MAX)) rating = value;
        });
    }
    return rating;
}

// A rank that has died is then as silent as one that is stopped, and nothing would end the wait.
// Slurm ends a step when it loses a PMIx client; on PMI it need not.
bool job_may_outlive_a_rank() {
    if (!name_service_is_available() && !runs_on_slurm_pmix()) return true;
    const char* recovery = getenv("OMPI_MCA_orte_enable_recovery");
    return ulfm_enabled() || (recovery != nullptr && parse_boolean(recovery).value_or(true));
}

// Open MPI's own registration cache turns the default into 1 when another BTL starts one.
bool user_set_leave_pinned() {
    const mca_base_var_t* variable = find_variable("mpi_leave_pinned");
    return opal_leave_pinned > 0 && variable && variable->mbv_source != MCA_BASE_VAR_SOURCE_DEFAULT;
}

// Open MPI registers it only with the BTL, which a job on the MTL need not have loaded.
std::optional<size_t> users_btl_eager_limit() {
    static size_t without_btl = 0;
    if (!find_variable("btl_openib_eager_limit")) {
        mca_base_var_register("opal", "btl", "openib", "eager_limit", "The largest eager message",
                              MCA_BASE_VAR_TYPE_SIZE_T, nullptr, 0, mca_base_var_flag_t{},
                              OPAL_INFO_LVL_4, MCA_BASE_VAR_SCOPE_READONLY, &without_btl);
    }
    const mca_base_var_t* limit = find_variable("btl_openib_eager_limit");
    if (!limit || limit->mbv_source == MCA_BASE_VAR_SOURCE_DEFAULT) return std::nullopt;
    return value_of<size_t>(*limit);
}

// Sites turn RDMA off with btl_openib_flags, which exists only while the BTL is loaded.
Rights rdma_allowed() {
    const mca_base_var_t* variable = find_variable("btl_openib_flags");
    const unsigned flags = variable ? value_of<unsigned>(*variable) : MCA_BTL_FLAGS_RDMA;
    return (flags & MCA_BTL_FLAGS_PUT ? kRemoteWrite : 0) |
           (flags & MCA_BTL_FLAGS_GET ? kRemoteRead : 0);
}

// The answer can cost a search of the kernel's configuration, which ranks without a GPU are spared.
bool has_driver_for_gpudirect() {
    const bool is_rank = ompi_mpi_state != OMPI_MPI_STATE_NOT_INITIALIZED;
    return (!is_rank || buffers_may_be_on_devices()) &&
           gpu::has_gpudirect_driver(
               std::string(bare_value(variable_text("btl_openib_gpu_kernel_config_file"))));
}

}  // namespace

void register_parameters() {
    for (const Parameter& parameter : parameter_table()) register_variable(parameter);
    static bool yes = true;
    static bool cuda_gdr = kBuiltWithCuda && OMPI_MAJOR_VERSION > 4;
    static bool driver_gdr = has_driver_for_gpudirect();
    register_constant("have_fork_support", "Read-only: a process may fork", &yes);
    register_constant("have_cuda_gdr", "Read-only: built with GPUDirect for CUDA", &cuda_gdr);
    register_constant("have_driver_gdr", "Read-only: a driver for GPUDirect is loaded",
                      &driver_gdr);
}

Settings read_settings() {
    Reading reading = read_parameters(variable_text);
    HostLog log;
    for (const std::string& notice : reading.notices) log.report(notice, notice);

    if (auto& limit = reading.settings.mtl.eager_limit; !limit) limit = users_btl_eager_limit();
    Config& engine = reading.settings.engine;
    reading.settings.windows.rdma = rdma_allowed();
    engine.read_large_messages = (reading.settings.windows.rdma & kRemoteRead) != 0;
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
    for (const std::string& notice : misspelt_variables()) HostLog().report(notice, notice);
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

bool verbose_was_requested() {
    const auto is_on = [](const char* name) {
        return parse_boolean(bare_value(variable_text(name))).value_or(false);
    };
    return is_on("btl_openib_verbose") || is_on("btl_openib_memory_registration_verbose");
}

}  // namespace openib
