#include "ompi/mca/mtl/openib/mtl.h"

#include <fmt/format.h>

#include "ompi/mca/mtl/openib/budget_watch.h"
#include "ompi/mca/mtl/openib/cancel_watch.h"
#include "ompi/mca/mtl/openib/pml_patches.h"
#include "ompi/mca/mtl/openib/status_tables.h"

namespace openib::mtl {
namespace {

static_assert(match::kFirstOpcode == kFirstMtlTag && match::kLastOpcode <= kLastMtlTag);

match::Protocol::Limits limits_of(const MtlSettings& options) {
    return {.unexpected_bytes = options.unexpected_limit,
            .job_size = own_job_size(),
            .self = to_process_name(OPAL_PROC_MY_NAME),
            .self_eager_limit = std::max(options.eager_limit.value_or(0), match::kSelfEagerLimit),
            .background_bytes = options.background_threshold,
            .on_exhausted = start_budget_watch};
}

std::optional<match::ContextName> name_of(const ompi_communicator_t* communicator) {
    const auto id = extended_context_id(communicator);
    if (!id) return std::nullopt;
    return match::ContextName{id->first, id->second};
}

std::vector<uint32_t> other_jobs_in(const ompi_communicator_t* communicator) {
    ompi_group_t* group = communicator->c_remote_group;
    std::vector<uint32_t> jobs;
    for (int rank = 0; rank < group->grp_proc_count; ++rank) {
        const uint32_t job = member_name(group, rank).job;
        if (job != OPAL_PROC_MY_NAME.jobid && std::ranges::find(jobs, job) == jobs.end()) {
            jobs.push_back(job);
        }
    }
    return jobs;
}

}  // namespace

constinit MtlStorage storage;

Mtl::Mtl(Runtime& runtime, const MtlSettings& options)
    : Matcher(runtime.engine(), limits_of(options), kConvertorPacker, opal_uses_threads),
      options(options),
      runtime_(runtime),
      endpoints_(protocol, runtime.gpu(), OPAL_PROC_MY_NAME.jobid, options.eager_limit) {}

bool Mtl::close() {
    if (!chosen_) return false;
    runtime_.after_gpu_progress = nullptr;
    opal_progress_unregister(progress);
    Matcher::close();
    stop_budget_watch();
    stop_cancel_watch();
    unpatch_pml();
    endpoints_.detach_from_peers();
    return true;
}

void Mtl::add_processes(std::span<ompi_proc_t*> processes) {
    if (std::exchange(chosen_, true)) return;
    runtime_.on_processes_added();
    runtime_.after_gpu_progress = [] { the_mtl().complete_finished(); };
    // Ahead of the BTL's, so that nothing is polled between a neighbour's message and its receiver.
    opal_progress_register(progress);
    open(progress);
    shared_memory_.open(processes);
    board_.emplace(match::status_of(protocol));
    patch_pml();
}

void Mtl::remove_processes(std::span<ompi_proc_t*> processes) { shared_memory_.close(processes); }

// calloc, so that the table of a large communicator takes memory only where it is used.
bool Mtl::add_communicator(ompi_communicator_t* communicator) {
    const size_t peers = communicator->c_remote_group->grp_proc_count;
    auto* state =
        static_cast<Communicator*>(calloc(1, sizeof(Communicator) + peers * sizeof(void*)));
    if (!state) return false;
    state->origin.source = communicator->c_my_rank;
    state->origin.context = state->context = context_id(communicator);
    if (const auto name = name_of(communicator)) {
        const auto guard = protocol.guard();
        state->context = protocol.context_named(*name);
        state->origin.context = state->context | match::kAliasBit;
    }
    if (auto jobs = other_jobs_in(communicator); !jobs.empty()) {
        connected_jobs_.add(communicator);
        const auto guard = protocol.guard();
        endpoints_.hold(jobs);
        other_jobs_[communicator] = std::move(jobs);
    }
    communicator->c_pml_comm = reinterpret_cast<mca_pml_comm_t*>(state);
    return true;
}

void Mtl::remove_communicator(ompi_communicator_t* communicator) {
    if (!communicator->c_pml_comm) return;
    connected_jobs_.remove(communicator);
    {
        const auto guard = protocol.guard();
        protocol.close_context(state_of(communicator).context);
        free(std::exchange(communicator->c_pml_comm, nullptr));
        const auto held = other_jobs_.extract(communicator);
        endpoints_.let_go(held ? held.mapped() : std::vector<uint32_t>());
    }
    // Another thread may have matched a message that closing made room for.
    if (protocol.is_locked()) complete_finished_among_threads();
}

match::Endpoint& Mtl::find_endpoint(ompi_communicator_t* communicator, int rank) {
    const opal_proc_t* process = &ompi_comm_peer_lookup(communicator, rank)->super;
    const ProcessName name = to_process_name(process->proc_name);
    match::Endpoint* endpoint = name == protocol.self().process() ? &protocol.self() : nullptr;
    if (!endpoint && options.shared_memory) endpoint = shared_memory_.endpoint_to(name);
    Peer* peer = endpoint ? nullptr : runtime_.reach(process);
    if (!endpoint && !peer) {
        runtime_.log.print(
            fmt::format("the MTL cannot reach rank {} on {}, and has no other transport. To fall "
                        "back on TCP, use --mca btl openib,self,vader,tcp",
                        name.rank, host_name_of(process)));
        Runtime::abort_job();
    }

    const auto guard = protocol.guard();
    if (peer) endpoint = &endpoints_.reached(*peer);
    if (const auto context = name_of(communicator)) protocol.announce(*endpoint, *context);
    std::atomic_ref(state_of(communicator).endpoint(rank))
        .store(endpoint, std::memory_order_release);
    return *endpoint;
}

void Mtl::dispatch(Peer& peer, uint8_t tag, ByteView bytes) {
    if (tag >= kFirstMtlTag) {
        const auto guard = protocol.guard();
        deliver(peer, tag, bytes);
    } else {
        engine.dispatch(peer, tag, bytes);
    }
}

void Mtl::refuse(ProcessName sender) {
    runtime_.log.print(fmt::format(
        "rank {} sent a message that the MTL cannot read. Check that every host has the same "
        "version of openib, and that the program does not overwrite memory",
        sender.rank));
    Runtime::abort_job();
}

int Mtl::progress() noexcept {
    Mtl& mtl = the_mtl();
    if (mtl.protocol.is_locked()) [[unlikely]]
        return mtl.progress_among_threads();

    Peer* sender = nullptr;
    const auto deliver = [&sender](Peer & peer, uint8_t tag, ByteView bytes)
        __attribute__((always_inline)) {
        sender = &peer;
        if (tag >= kFirstMtlTag) [[likely]]
            return the_mtl().deliver(peer, tag, bytes);
        the_mtl().dispatch(peer, tag, bytes);
    };
    int events = mtl.engine.progress(deliver);
    while (sender && !mtl.protocol.nothing_posted() && events < kLongestRun &&
           mtl.engine.poll_peer(*sender, deliver)) {
        ++events;
    }
    if (mtl.shared_memory_.has_backlog()) [[unlikely]]
        events += mtl.shared_memory_.retry();
    while (match::Request* request = mtl.protocol.take_finished_unlocked()) complete(*request);
    return events;
}

int Mtl::progress_among_threads() {
    const std::optional<int> polled =
        poll_locked([this](Peer& peer, uint8_t tag, ByteView bytes) { deliver(peer, tag, bytes); });
    if (!polled) return 0;
    int events = *polled;
    if (shared_memory_.has_backlog()) events += shared_memory_.retry();
    if (events != 0 || may_finish_unseen()) events += complete_finished_among_threads();
    return events;
}

int Mtl::complete_finished_among_threads() {
    return complete_locked([](match::Request& request) { complete(request); });
}

}  // namespace openib::mtl
