#include "ompi/mca/mtl/openib/mtl.h"

#include <fmt/format.h>

#include "ompi/mca/mtl/openib/shortcuts.h"
#include "opal/mca/common/openib/osc_repair.h"

namespace openib::mtl {
namespace {

static_assert(match::kFirstKind == kFirstMtlTag && match::kLastKind <= kLastMtlTag);

// Bounds how long one busy peer keeps a progress call from the others.
constexpr int kLongestRun = 64;

match::Protocol::Limits limits_of(const Options& options) {
    return {.unexpected_bytes = options.unexpected_limit, .job_size = own_job_size()};
}

std::optional<match::ContextName> name_of(const ompi_communicator_t* communicator) {
    const auto id = extended_context_id(communicator);
    if (!id) return std::nullopt;
    return match::ContextName{id->first, id->second};
}

}  // namespace

constinit MtlStorage storage;

Mtl::Mtl(Runtime& runtime, const Options& options)
    : engine(runtime.engine()),
      protocol(limits_of(options), kConvertorPacker, opal_uses_threads),
      runtime_(runtime),
      options_(options) {}

Mtl::~Mtl() {
    // Nobody may poll again: the engine may still hold completions that point in here.
    if (chosen_) runtime_.progress_owner = [] { return 0; };
    remove_shortcuts();
    if (chosen_) opal_progress_unregister(progress);
    for (match::EngineRoute& route : routes_) route.peer->mtl_data = nullptr;
}

void Mtl::add_processes(std::span<ompi_proc_t*> processes) {
    if (std::exchange(chosen_, true)) return;
    repair_future_windows();
    runtime_.progress_owner = progress;
    // Ahead of the BTL's, so that nothing is polled between a neighbour's message and its receiver.
    opal_progress_register(progress);
    shared_memory_.open(processes);
    if (options_.shortcuts) install_shortcuts();
}

void Mtl::remove_processes(std::span<ompi_proc_t*> processes) { shared_memory_.close(processes); }

// calloc, so that the table of a large communicator takes memory only where it is used.
bool Mtl::add_communicator(ompi_communicator_t* communicator) {
    const size_t peers = communicator->c_remote_group->grp_proc_count;
    auto* state =
        static_cast<Communicator*>(calloc(1, sizeof(Communicator) + peers * sizeof(void*)));
    if (!state) return false;
    state->rank = communicator->c_my_rank;
    state->context_sent = state->context = context_id(communicator);
    if (const auto name = name_of(communicator)) {
        const auto guard = protocol.guard();
        state->context = protocol.context_named(*name);
        state->context_sent = state->context | match::kAliasBit;
    }
    communicator->c_pml_comm = reinterpret_cast<mca_pml_comm_t*>(state);
    return true;
}

void Mtl::remove_communicator(ompi_communicator_t* communicator) {
    if (!communicator->c_pml_comm) return;
    const auto guard = protocol.guard();
    protocol.close_context(state_of(communicator).context);
    free(std::exchange(communicator->c_pml_comm, nullptr));
}

match::Route& Mtl::find_route(ompi_communicator_t* communicator, int rank) {
    const opal_proc_t* process = &ompi_comm_peer_lookup(communicator, rank)->super;
    const ProcessName name = to_process_name(process->proc_name);
    match::Route* route = options_.shared_memory ? shared_memory_.route_to(name) : nullptr;
    Peer* peer = route ? nullptr : runtime_.reach(process);
    if (!route && !peer) {
        runtime_.log.print(
            fmt::format("the MTL cannot reach rank {} on {}, and pml/cm has no other "
                        "transport; --mca pml ob1 can fall back on TCP",
                        name.rank, host_name_of(process)));
        Runtime::abort_job();
    }

    const auto guard = protocol.guard();
    if (peer)
        route = peer->mtl_data ? static_cast<match::Route*>(peer->mtl_data) : &add_route(*peer);
    if (const auto context = name_of(communicator)) protocol.announce(*route, *context);
    std::atomic_ref(state_of(communicator).route(rank)).store(route, std::memory_order_release);
    return *route;
}

match::Route& Mtl::add_route(Peer& peer) {
    match::Route& route = routes_.emplace_back(protocol, engine, peer, options_.eager_limit);
    peer.mtl_data = &route;
    return route;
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
    if (opal_using_threads()) [[unlikely]]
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
           mtl.engine.poll_ring(*sender, deliver)) {
        ++events;
    }
    if (mtl.shared_memory_.has_backlog()) [[unlikely]]
        events += mtl.shared_memory_.retry();
    while (match::Request* request = mtl.protocol.take_finished()) complete(*request);
    return events;
}

// One thread at a time, which keeps the deliveries in order. The others do not wait for it.
int Mtl::progress_among_threads() {
    const std::thread::id self = std::this_thread::get_id();
    std::thread::id owner;
    const bool outermost =
        progressing_.compare_exchange_strong(owner, self, std::memory_order_acquire);
    if (!outermost && owner != self) return 0;
    int events = engine.progress(
        [this](Peer& peer, uint8_t tag, ByteView bytes) { dispatch(peer, tag, bytes); });
    if (outermost) progressing_.store({}, std::memory_order_release);
    if (shared_memory_.has_backlog()) events += shared_memory_.retry();
    if (events != 0) complete_finished_among_threads();
    return events;
}

void Mtl::complete_finished_among_threads() {
    const auto take = [this] {
        const auto guard = protocol.guard();
        return protocol.take_finished();
    };
    while (match::Request* request = take()) complete(*request);
}

}  // namespace openib::mtl
