#include "ompi/mca/osc/openib/module.h"

#include "ompi/mca/osc/openib/hints.h"
#include "ompi/mca/osc/openib/progress.h"

namespace openib::osc {
namespace {

// What the ranks must do alike. Each member is the least that any rank proposes.
struct Agreement {
    uint64_t id;
    uint64_t adapter_atomics;
    uint64_t shared_memory;
    uint64_t gather_limit;
};

}  // namespace

int error_code_of(window::Status status) {
    using enum window::Status;
    if (status == kRange) return MPI_ERR_RMA_RANGE;
    if (status == kSync) return MPI_ERR_RMA_SYNC;
    return status == kAttach ? MPI_ERR_RMA_ATTACH : OMPI_ERR_UNREACH;
}

Module::Module(ompi_win_t* handle)
    : ompi_osc_base_module_t{}, handle(handle), runtime_(Progress::join()) {
    osc_free = free_window;
    set_operations(*this);
    set_synchronisation(*this);
}

Module::~Module() {
    if (window) Progress::complete_requests(*this);
    window.reset();
    runtime_.engine().disown_memory(own_part_);
    for (KnownGroup* known : {&posted_to, &started_with}) {
        if (known->group) OBJ_RELEASE(known->group);
    }
    if (communicator != MPI_COMM_NULL) ompi_comm_free(&communicator);
    Progress::leave();
}

int Module::create(ompi_win_t* handle, const Arguments& arguments, const WindowSettings& options) {
    std::unique_ptr<Module> module(new Module(handle));
    const int result = module->open(arguments, options);
    if (result == MPI_SUCCESS) handle->w_osc_module = module.release();
    return result;
}

int Module::open(const Arguments& arguments, const WindowSettings& options) {
    if (const int error = ompi_comm_dup(arguments.communicator, &communicator)) {
        communicator = MPI_COMM_NULL;
        return error;
    }
    window::Setup setup;
    setup.rank = ompi_comm_rank(communicator);
    setup.ranks = ompi_comm_size(communicator);
    setup.dynamic = arguments.flavor == MPI_WIN_FLAVOR_DYNAMIC;
    setup.size = arguments.size;
    setup.unit = arguments.unit;
    setup.rdma = options.rdma;
    accelerator = runtime_.gpu().accelerator();
    if (accelerator) setup.gpu = &runtime_.gpu();
    setup.defer_locks = options.defer_locks && !calls_can_overlap();

    const Hints hints = read_hints(arguments.info, runtime_.settings.atomics);
    Agreement agreed{setup.rank == 0 ? random_word() >> 1 : INT64_MAX,
                     hints.adapter_atomics && !setup.dynamic, options.shared_memory,
                     static_cast<uint64_t>(options.gather_limit)};
    if (const int error = PMPI_Allreduce(MPI_IN_PLACE, &agreed, sizeof agreed / sizeof agreed.id,
                                         MPI_INT64_T, MPI_MIN, communicator)) {
        return error;
    }
    setup.id = agreed.id;
    setup.adapter_atomics = agreed.adapter_atomics != 0;
    publish_hints(handle, setup.adapter_atomics);

    if (arguments.flavor == MPI_WIN_FLAVOR_ALLOCATE) {
        allocation_ =
            allocate_window(communicator, hints.alignment,
                            agreed.shared_memory != 0 && setup.ranks > 1, setup, runtime_.log);
        if (!allocation_) return MPI_ERR_NO_MEM;
        *arguments.base = setup.base;
        if (setup.size != 0) {
            own_part_ = setup.base;
            runtime_.engine().own_memory(own_part_, setup.size);
        }
    } else if (!setup.dynamic) {
        setup.base = *arguments.base;
    }

    // Either collective keeps requests away until every rank serves the window.
    const bool gathers = !setup.dynamic && setup.ranks <= agreed.gather_limit;
    window.emplace(Progress::dispatcher(), static_cast<Runner&>(*this), std::move(setup));
    if (!gathers) return PMPI_Barrier(communicator);
    std::vector<window::Descriptor> all(ompi_comm_size(communicator));
    const int result = PMPI_Allgather(&window->descriptor(), sizeof all[0], MPI_BYTE, all.data(),
                                      sizeof all[0], MPI_BYTE, communicator);
    window->describe_all(std::move(all));
    return result;
}

// MPI_Finalize frees the windows that the program left, when all ranks have met already, and in an
// order that may differ between them.
int Module::free_window(ompi_win_t* handle) noexcept {
    const std::unique_ptr<Module> module(&module_of(handle));
    if (mpi_is_finalized()) {
        module->window->epochs().abandon();
    } else {
        module->window->epochs().close();
        PMPI_Barrier(module->communicator);
    }
    return OMPI_SUCCESS;
}

Peer* Module::reach(uint32_t rank) {
    return runtime_.reach(&ompi_comm_peer_lookup(communicator, static_cast<int>(rank))->super);
}

// What is awaited nearly always comes through the engine, but the rest of Open MPI must move too.
void Module::poll() {
    constexpr unsigned kPollsPerProgress = 4;
    const unsigned polls = polls_.load(std::memory_order_relaxed) + 1;
    polls_.store(polls, std::memory_order_relaxed);
    if (runtime_.engine().poll() != 0) return;
    if (polls % kPollsPerProgress == 0) opal_progress();
}

}  // namespace openib::osc
