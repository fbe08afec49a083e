// The BTL's life: parameters, start, peers and end.
#include <fmt/format.h>

#include "btl_openib/base/error.h"
#include "opal/mca/btl/openib/module.h"
#include "opal/mca/common/openib/entry_points.h"
#include "opal/mca/common/openib/job_choice.h"
#include "opal/mca/common/openib/parameters.h"
#include "opal/mca/common/openib/patches/communicators.h"

namespace openib::btl {
namespace {

// Stands for "what one receive buffer holds", which a small memlock limit makes less.
constexpr size_t kDefaultFragment = 16384 + 112;
// Below this, copying is cheaper than a look in the registration cache.
constexpr size_t kCopiedTransfer = 2048;

mca_btl_base_module_error_cb_fn_t report_error = nullptr;

bool survive_loss(Peer& peer) {
    if (!ulfm_enabled() || !report_error) return false;
    std::string text = "openib lost the connection";
    report_error(&module, MCA_BTL_ERROR_FLAGS_NONFATAL, opal_proc_for_name(to_opal_name(peer.name)),
                 text.data());
    return true;
}

int add_procs(mca_btl_base_module_t* /*module*/, size_t count, opal_proc_t** processes,
              mca_btl_base_endpoint_t** endpoints, opal_bitmap_t* reachable) noexcept {
    runtime->on_processes_added();
    for (size_t index = 0; index < count; ++index) {
        runtime->transport().expect_choice(to_process_name(processes[index]->proc_name));
        endpoints[index] = endpoint_of(runtime->reach(processes[index]));
        if (endpoints[index] && reachable) opal_bitmap_set_bit(reachable, static_cast<int>(index));
    }
    return OPAL_SUCCESS;
}

// Open MPI calls this for a peer that another BTL has won, and in MPI_Finalize, when the MTL may
// have stopped us already. MPI_Comm_disconnect does not.
int del_procs(mca_btl_base_module_t* /*module*/, size_t count, opal_proc_t** /*processes*/,
              mca_btl_base_endpoint_t** endpoints) noexcept {
    for (mca_btl_base_endpoint_t* endpoint : std::span(endpoints, count)) {
        if (engine && endpoint) engine->release(peer_of(endpoint));
    }
    return OPAL_SUCCESS;
}

// Only pml/ob1 calls this, so it shows that ob1 has been chosen.
int register_error(mca_btl_base_module_t* /*module*/, mca_btl_base_module_error_cb_fn_t callback) {
    report_error = callback;
    serve_ob1();
    patches::follow_communicators(*engine);
    return OPAL_SUCCESS;
}

int finalize(mca_btl_base_module_t* /*module*/) noexcept {
    if (!runtime) return OPAL_SUCCESS;
    patches::stop_following_communicators();
    stop_deliveries();
    runtime->survive_loss = nullptr;
    runtime = nullptr;
    engine = nullptr;
    report_error = nullptr;
    Runtime::release();
    return OPAL_SUCCESS;
}

void fit_fragment_size(const char* name, size_t& size) {
    if (size == kDefaultFragment) size = engine->largest_whole_message();
    if (size > kMaxMessageSize)
        throw Error(
            fmt::format("btl_openib_{} is {}, and the most is {}", name, size, kMaxMessageSize));
}

void fit_module_to_engine() {
    fit_fragment_size("eager_limit", module.btl_eager_limit);
    fit_fragment_size("rndv_eager_limit", module.btl_rndv_eager_limit);
    fit_fragment_size("max_send_size", module.btl_max_send_size);
    module.btl_rndv_eager_limit = std::min(module.btl_rndv_eager_limit, module.btl_eager_limit);
    module.btl_max_send_size = std::max(module.btl_max_send_size, module.btl_eager_limit);
    // A user's `flags` cannot know of this one, and it is true whatever they choose.
    module.btl_flags |= kRemoteCompletionFlag;
    if (runtime->gpu().accelerator()) add_gpu_functions();

    Settings& settings = runtime->settings;
    read_port_ratings(engine->card(), settings);
    module.btl_latency = settings.latency.value_or(module.btl_latency);
    if (module.btl_bandwidth == 0) module.btl_bandwidth = engine->card().ports.front().megabits;
    module.btl_bandwidth = settings.bandwidth.value_or(module.btl_bandwidth);
}

mca_btl_base_module_t** initialize(int* count, bool /*progress_threads*/,
                                   bool /*mpi_threads*/) noexcept {
    *count = 0;
    runtime = Runtime::acquire();
    if (!runtime) return nullptr;
    engine = &runtime->engine();
    try {
        fit_module_to_engine();
    } catch (const Error& error) {
        runtime->log.report("settings", error.what());
        Runtime::abort_job();
    }
    start_deliveries();
    runtime->survive_loss = survive_loss;
    // The wait for the last messages may need cards. Only pml/ob1 is sure to end before this runs.
    close_before_launcher([](void* /*unused*/) {
        if (report_error) finalize(&module);
    });

    auto** modules = static_cast<mca_btl_base_module_t**>(
        malloc(sizeof(mca_btl_base_module_t*)));  // Open MPI frees it
    modules[0] = &module;
    *count = 1;
    return modules;
}

int register_component() noexcept {
    mca_btl_base_component_t* component = module.btl_component;
    module = {};
    module.btl_component = component;
    module.btl_add_procs = add_procs;
    module.btl_del_procs = del_procs;
    module.btl_finalize = finalize;
    module.btl_register_error = register_error;
    module.btl_dump = mca_btl_base_dump;
    add_send_functions();
    add_rdma_functions();

    module.btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT;
    module.btl_latency = 4;
    module.btl_flags = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_RDMA;
    module.btl_eager_limit = module.btl_rndv_eager_limit = module.btl_max_send_size =
        kDefaultFragment;
    module.btl_rdma_pipeline_send_length = module.btl_rdma_pipeline_frag_size = size_t{1} << 20;
    // ob1's put pipeline waits for ever for a registration that fails, where its other ways copy.
    module.btl_min_rdma_pipeline_size = SIZE_MAX;
    module.btl_registration_handle_size = sizeof(RemoteKey);
    module.btl_get_local_registration_threshold = module.btl_put_local_registration_threshold =
        kCopiedTransfer;
    // The stock component's files set it. Open MPI would make it a constant, and warn of them.
    mca_base_component_var_register(
        &component->btl_version, "atomic_flags", "No effect: the BTL offers no atomics",
        MCA_BASE_VAR_TYPE_UNSIGNED_INT, &mca_btl_base_atomic_enum->super, 0, mca_base_var_flag_t{},
        OPAL_INFO_LVL_5, MCA_BASE_VAR_SCOPE_READONLY, &module.btl_atomic_flags);
    mca_btl_base_param_register(&component->btl_version, &module);
    module.btl_atomic_flags = 0;
    module.btl_flags &= ~(MCA_BTL_FLAGS_ATOMIC_OPS | MCA_BTL_FLAGS_ATOMIC_FOPS);
    register_shared_variables(&component->btl_version);
    return OPAL_SUCCESS;
}

}  // namespace
}  // namespace openib::btl

void openib_fill_btl_component(mca_btl_base_component_t* component) {
    using namespace openib::btl;
    module.btl_component = component;
    component->btl_version.mca_register_component_params = register_component;
    component->btl_version.mca_open_component = openib::follow_choice;
    component->btl_init = initialize;
    component->btl_progress = progress;
}
