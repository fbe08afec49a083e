#include "opal/mca/common/openib/osc_repair.h"

#include <dlfcn.h>
#include <link.h>

#include <map>
#include <vector>

#include "opal/mca/common/openib/compat.h"

namespace openib {

namespace {

struct Place {
    unsigned node;
    unsigned rank_on_node;
};

ompi_osc_base_component_select_fn_t create_window = nullptr;
// The code that takes a shared lock inside its own exclusive one.
uintptr_t relocker_begin = 0;
size_t relocker_size = 0;
bool misreads_table = false;
thread_local bool awaits_table = false;
thread_local Place* own_table = nullptr;

int first_rank_on_this_node(ompi_communicator_t* comm) {
    for (int rank = 0; rank < ompi_comm_rank(comm); ++rank) {
        const ompi_proc_t* process = ompi_group_peer_lookup_existing(comm->c_local_group, rank);
        if (process && OPAL_PROC_ON_LOCAL_NODE(process->super.proc_flags)) return rank;
    }
    return ompi_comm_rank(comm);
}

// Collective. Each node's first rank holds a part of the table; `part` is null on the others.
void lay_out_again(ompi_communicator_t* comm, Place* part) {
    const size_t size = ompi_comm_size(comm);
    std::vector<int> leaders(size);
    const int leader = first_rank_on_this_node(comm);
    PMPI_Allgather(&leader, 1, MPI_INT, leaders.data(), 1, MPI_INT, comm);

    std::map<int, Place> next_on_node;
    std::vector<Place> places;
    for (const int first : leaders) {
        Place& next =
            next_on_node.try_emplace(first, Place{static_cast<unsigned>(next_on_node.size()), 0})
                .first->second;
        places.push_back({next.node, next.rank_on_node++});
    }
    const size_t nodes = next_on_node.size();
    if (size % nodes == 0) return;
    const size_t per_part = (size + nodes - 1) / nodes;
    for (size_t rank = 0; part && leader == ompi_comm_rank(comm) && rank < size; ++rank) {
        if (rank * nodes / size == places[leader].node) part[rank % per_part] = places[rank];
    }
    PMPI_Barrier(comm);
}

// osc/rdma skips the lock of a remote compare-and-swap for both of the values that this hint can
// have.
void make_swaps_take_the_lock(ompi_win_t* window) {
    const int any_operation = OMPI_WIN_ACCUMULATE_OPS_SAME_OP + 1;
    static_assert(sizeof window->w_acc_ops == sizeof any_operation);
    std::memcpy(&window->w_acc_ops, &any_operation, sizeof any_operation);
}

int create_and_repair(ompi_win_t* window, void** base, size_t size, int unit,
                      ompi_communicator_t* comm, opal_info_t* info, int flavor, int* model) {
    awaits_table = true;
    own_table = nullptr;
    const int result = create_window(window, base, size, unit, comm, info, flavor, model);
    awaits_table = false;
    if (result != OMPI_SUCCESS || !ompi_group_have_remote_peers(comm->c_local_group)) return result;
    misreads_table ? lay_out_again(comm, own_table) : make_swaps_take_the_lock(window);
    return result;
}

void find_relocker(const mca_base_component_t& component) {
    Dl_info file{};
    dladdr(&component, &file);
    void* library = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void* function = dlsym(library, "ompi_osc_rdma_find_dynamic_region");
    void* symbol = nullptr;
    if (function && dladdr1(function, &file, &symbol, RTLD_DL_SYMENT) != 0) {
        relocker_begin = reinterpret_cast<uintptr_t>(function);
        relocker_size = static_cast<const ElfW(Sym)*>(symbol)->st_size;
    }
    if (library) dlclose(library);
}

}  // namespace

void repair_future_windows() {
    if (create_window) return;
    mca_base_component_list_item_t* item = nullptr;
    OPAL_LIST_FOREACH(item, &ompi_osc_base_framework.framework_components,
                      mca_base_component_list_item_t) {
        const mca_base_component_t& found = *item->cli_component;
        if (std::string_view(found.mca_component_name) != "rdma") continue;
        auto& component =
            reinterpret_cast<ompi_osc_base_component_t&>(const_cast<mca_base_component_t&>(found));
        create_window = std::exchange(component.osc_select, create_and_repair);
        misreads_table = OMPI_MAJOR_VERSION == 4 && found.mca_component_release_version <= 4;
        if (misreads_table && found.mca_component_release_version >= 1) find_relocker(found);
    }
}

void note_window_memory(void* address) {
    if (std::exchange(awaits_table, false)) own_table = static_cast<Place*>(address);
}

uint64_t bits_to_hide_from(const void* caller) {
    constexpr uint64_t kHeldExclusively = uint64_t{1} << 63;
    return reinterpret_cast<uintptr_t>(caller) - relocker_begin < relocker_size ? kHeldExclusively
                                                                                : 0;
}

}  // namespace openib
