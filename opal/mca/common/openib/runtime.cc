#include "opal/mca/common/openib/runtime.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "btl_openib/base/error.h"
#include "btl_openib/memory/kernel_watch.h"
#include "opal/mca/common/openib/accelerator.h"
#include "opal/mca/common/openib/job_choice.h"
#include "opal/mca/common/openib/memory_hooks.h"
#include "opal/mca/common/openib/parameters.h"
#include "opal/mca/common/openib/patches/alloc_mem.h"
#include "opal/mca/common/openib/performance_variables.h"
#include "opal/mca/common/openib/summary.h"

namespace openib {
namespace {

// MPI_T may read them before MPI_Init and after MPI_Finalize.
Counters counters;
// Not destroyed by the C++ run-time: a forked child has the engine's memory, but not its thread.
Runtime* runtime = nullptr;
unsigned users = 0;
pid_t owner = 0;
bool wanted = false;
bool exiting = false;
bool messages_were_lost = false;

// While a tool keeps MPI_T open, MPI_Finalize does not close the components, and other jobs would
// get no goodbye.
void release_after_finalize() {
    exiting = mpi_is_finalized();
    while (exiting && users != 0 && getpid() == owner) Runtime::release();
}

int poll_gpu() noexcept {
    const int events = runtime->gpu().progress();
    if (events != 0 && runtime->after_gpu_progress) runtime->after_gpu_progress();
    return events;
}

void report_left_out(const Fabric& fabric, Log& log) {
    const std::string reasons = fmt::format("{}", fmt::join(fabric.left_out, " "));
    if (!fabric.ports.empty()) {
        if (fabric.faulty)
            log.report("ports", fmt::format("{} Going on with {}.", reasons,
                                            fabric.ports.front().card.name));
    } else if (fabric.faulty || job_choice().named()) {
        const char* none =
            "this host has no verbs device. Load the adapter's driver and install its provider "
            "(ibverbs-providers), or try `openib_run --soft`.";
        log.report(
            "ports",
            fmt::format(
                "no usable port: {} Open MPI's other transports are used, if any is selected.",
                reasons.empty() ? none : reasons));
    }
    for (const std::string& reason : fabric.left_out) log.trace("left out " + reason);
}

// Otherwise the first message would only find that the ports share no connection method.
void report_missing_carrier(const Card& card, const Directory& directory, Log& log) {
    if (name_service_is_available() || directory.job_size() == 1 ||
        std::ranges::any_of(card.ports, &CardPort::has_own_carrier))
        return;
    log.report("carrier",
               fmt::format("{} can connect only through the launcher's name service, and this "
                           "launcher has none. Start the job with mpirun in place of srun, or "
                           "allow udcm or rdmacm if the device has them.",
                           card.ports.front().name));
}

std::unique_ptr<MemoryEvents> open_memory_events(CacheMode& mode, Log& log) {
    if (mode.kind == CacheMode::kUserfaultfd) return std::make_unique<KernelWatch>(log);
    if (mode.kind == CacheMode::kHooks) {
        if (auto hooks = MemoryHooks::install()) return hooks;
        mode = {CacheMode::kOwnMemory, mode.obstacle + "; and memory hooks do not work here"};
    }
    return std::make_unique<MemoryEvents>();
}

}  // namespace

void register_shared_variables(const mca_base_component_t* component) {
    register_parameters();
    register_performance_variables(component, counters);
}

Runtime* Runtime::acquire() {
    if (users == 0) {
        report_misspellings();
        wanted = true;
        take_windows_from_osc_rdma();  // even with no port: the ranks choose together
        auto started = std::make_unique<Runtime>();
        if (!started->start()) return nullptr;
        runtime = started.release();
        if (runtime->settings.engine.cache_registrations)
            patches::report_allocations_to(&runtime->engine());
        if (runtime->accelerator_) opal_progress_register(poll_gpu);
        if (std::exchange(owner, getpid()) == 0) atexit(release_after_finalize);
    }
    ++users;
    return runtime;
}

void Runtime::release() {
    if (users == 0 || --users != 0) return;
    if (runtime->settings.summary != Summary::kNone) runtime->print_summary();
    if (runtime->accelerator_) opal_progress_unregister(poll_gpu);
    patches::report_allocations_to(nullptr);
    delete std::exchange(runtime, nullptr);
    if (messages_were_lost) abort_job();
}

void Runtime::print_summary() {
    const RankSummary own{directory_.self(), engine_->card(), engine_->counters(),
                          engine_->peer_summaries(), transport_->last_seen()};
    std::string text = format_summary(own, settings);
    // At exit the launcher has gone, and with it the way to another rank's address.
    if (const auto total = exiting ? std::nullopt : job_total_->gather(own))
        text += format_summary(*total, settings);
    fputs(text.c_str(), stderr);
}

Runtime* Runtime::running() { return runtime; }

bool Runtime::was_wanted() { return wanted; }

bool Runtime::start() {
    Fabric fabric;
    try {
        settings = read_settings();
        accelerator_ = open_accelerator(log, settings);
        if (accelerator_)
            settings.engine.fabric.gpu_folder =
                accelerator_->pci_folder(gpu::Accelerator::kCurrentGpu);
        fabric = open_fabric(settings.engine, log);
    } catch (const std::exception& error) {
        log.report("settings", error.what());
        abort_job();
    }
    report_left_out(fabric, log);
    try {
        if (!fabric.ports.empty()) {
            const auto on_peer_lost = [this](Peer& peer) {
                if (!survive_loss || !survive_loss(peer)) abort_job();
            };
            journal_.emplace(settings.health, log.host(), log.shared_file("-health"),
                             [this](std::string_view text) { log.announce(text); });
            const auto on_event = [this](health::Event event) {
                journal_->record(std::move(event));
            };
            const auto after_event = [this] { journal_->flush(log); };
            const auto copy_with_gpu = [this](void* to, const void* from, size_t size) {
                accelerator_ ? accelerator_->copy(to, from, size)
                             : void(std::memcpy(to, from, size));
            };
            const auto on_messages_lost = [] { messages_were_lost = !ulfm_enabled(); };
            memory_events_ = open_memory_events(settings.cache_mode, log);
            engine_.emplace(settings.engine, std::move(fabric),
                            Host{directory_, *memory_events_, log, counters, on_peer_lost, on_event,
                                 mpi_is_finalized, after_event, copy_with_gpu, on_messages_lost});
            if (settings.summary != Summary::kNone)
                job_total_.emplace(*engine_, directory_, settings.engine.close_timeout);
            transport_.emplace(settings.mtl.shared_memory);
            monitor_.emplace(log.host(), directory_, counters,
                             transport_->status() + engine_->status() + journal_->status_entries());
            gpu_.emplace(*engine_, accelerator_.get(), settings.gpu, counters, log);
            report_missing_carrier(engine_->card(), directory_, log);
            return true;
        }
    } catch (const std::exception& error) {
        log.report("start", fmt::format("cannot start: {}.", error.what()));
    }
    try {
        Card without_ports;  // spares the peers a wait for it
        without_ports.host = log.host();
        directory_.publish_card(encode_card(without_ports));
    } catch (const Error& error) {
        log.trace(error.what());
    }
    return false;
}

void Runtime::on_processes_added() {
    take_windows_from_osc_rdma();
    if (job_total_) job_total_->reach_parent();
}

Peer* Runtime::reach(const opal_proc_t* process) {
    try {
        return &engine_->reach(to_process_name(process->proc_name));
    } catch (const std::exception& error) {
        const std::string text =
            fmt::format("cannot reach {}: {}", host_name_of(process), error.what());
        job_choice().named() ? log.report("unreachable", text) : log.trace(text);
        return nullptr;
    }
}

void Runtime::abort_job() {
    if (runtime && runtime->journal_) runtime->journal_->close(/*aborting=*/true);
    // The rank that prints the reason for this host may be another, and a moment behind. And once
    // we exit, a rank that is still starting can no longer tell that the reason has been printed.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    // From MPI_Finalize on, ompi_mpi_abort would end only this process.
    if (mpi_is_finalized() && !exiting) ompi_rte_abort(1, nullptr);
    ompi_mpi_abort(nullptr, 1);
    _exit(1);
}

}  // namespace openib
