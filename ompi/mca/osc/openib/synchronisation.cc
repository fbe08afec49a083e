// Fences, general active target synchronisation, locks and flushes.
#include <numeric>

#include "ompi/mca/osc/openib/module.h"

namespace openib::osc {
namespace {

window::Epochs& epochs_of(ompi_win_t* handle) { return module_of(handle).window->epochs(); }

bool is_checked(int assertions) { return !(assertions & MPI_MODE_NOCHECK); }

// False if one of the group's processes is not in the window.
bool translate(ompi_win_t* handle, ompi_group_t* group, KnownGroup& known) {
    if (group == known.group) return true;
    std::vector<int> members(ompi_group_size(group));
    std::iota(members.begin(), members.end(), 0);
    std::vector<int> ranks(members.size(), MPI_UNDEFINED);
    ompi_group_translate_ranks(group, static_cast<int>(members.size()), members.data(),
                               handle->w_group, ranks.data());
    if (std::ranges::count(ranks, MPI_UNDEFINED) != 0) return false;
    if (known.group) OBJ_RELEASE(known.group);
    OBJ_RETAIN(group);
    known = {group, {ranks.begin(), ranks.end()}};
    return true;
}

// Even with nothing to complete, the barrier keeps operations from a rank that has not come yet.
int fence(int assertions, ompi_win_t* handle) noexcept {
    const window::Status status = epochs_of(handle).fence(!(assertions & MPI_MODE_NOSUCCEED));
    if (status == window::Status::kSync) return to_mpi(status);
    const int met = PMPI_Barrier(module_of(handle).communicator);
    return status == window::Status::kOk ? met : to_mpi(status);
}

int post(ompi_group_t* group, int assertions, ompi_win_t* handle) noexcept {
    KnownGroup& known = module_of(handle).posted_to;
    if (!translate(handle, group, known)) return MPI_ERR_GROUP;
    return to_mpi(epochs_of(handle).post(known.ranks, is_checked(assertions)));
}

int start(ompi_group_t* group, int assertions, ompi_win_t* handle) noexcept {
    KnownGroup& known = module_of(handle).started_with;
    if (!translate(handle, group, known)) return MPI_ERR_GROUP;
    return to_mpi(epochs_of(handle).start(known.ranks, is_checked(assertions)));
}

int test(ompi_win_t* handle, int* flag) noexcept {
    bool ended = false;
    const window::Status status = epochs_of(handle).test(ended);
    *flag = ended;
    return to_mpi(status);
}

// Open MPI checks the rank of an operation, but not of these.
template <class Call>
[[gnu::always_inline]] inline int on_rank(int rank, ompi_win_t* handle, Call call) {
    if (ompi_win_peer_invalid(handle, rank)) [[unlikely]]
        return rank == MPI_PROC_NULL ? MPI_SUCCESS : MPI_ERR_RANK;
    return to_mpi(call(epochs_of(handle)));
}

int lock(int type, int rank, int assertions, ompi_win_t* handle) noexcept {
    return on_rank(rank, handle, [&](window::Epochs& epochs) {
        return epochs.lock(rank, type == MPI_LOCK_EXCLUSIVE, is_checked(assertions));
    });
}

int unlock(int rank, ompi_win_t* handle) noexcept {
    return on_rank(rank, handle, [&](window::Epochs& epochs) { return epochs.unlock(rank); });
}

template <bool kLocal>
int flush(int rank, ompi_win_t* handle) noexcept {
    return on_rank(rank, handle,
                   [&](window::Epochs& epochs) { return epochs.flush(rank, kLocal); });
}

template <bool kLocal>
int flush_all(ompi_win_t* handle) noexcept {
    return to_mpi(epochs_of(handle).flush_all(kLocal));
}

// Programs spin on it while they wait for an update, which then needs no background thread.
int synchronise_memory(ompi_win_t* /*handle*/) noexcept {
    opal_progress();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return MPI_SUCCESS;
}

}  // namespace

void set_synchronisation(ompi_osc_base_module_t& module) {
    module.osc_fence = fence;
    module.osc_post = post;
    module.osc_start = start;
    module.osc_complete = [](ompi_win_t* handle) noexcept {
        return to_mpi(epochs_of(handle).complete());
    };
    module.osc_wait = [](ompi_win_t* handle) noexcept { return to_mpi(epochs_of(handle).wait()); };
    module.osc_test = test;
    module.osc_lock = lock;
    module.osc_unlock = unlock;
    module.osc_lock_all = [](int assertions, ompi_win_t* handle) noexcept {
        return to_mpi(epochs_of(handle).lock_all(is_checked(assertions)));
    };
    module.osc_unlock_all = [](ompi_win_t* handle) noexcept {
        return to_mpi(epochs_of(handle).unlock_all());
    };
    module.osc_sync = synchronise_memory;
    module.osc_flush = flush<false>;
    module.osc_flush_local = flush<true>;
    module.osc_flush_all = flush_all<false>;
    module.osc_flush_local_all = flush_all<true>;
}

}  // namespace openib::osc
