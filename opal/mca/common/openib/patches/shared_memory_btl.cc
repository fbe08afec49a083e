#include "opal/mca/common/openib/patches/shared_memory_btl.h"

#include <fmt/format.h>

#include <algorithm>

#include "btl_openib/base/error.h"

namespace openib::patches {
namespace {

mca_btl_base_module_t* find_btl(std::string_view name = kSharedMemoryBtl) {
    opal_list_t* list = &mca_btl_base_modules_initialized;
    for (auto* item = opal_list_get_first(list); item != opal_list_get_end(list);
         item = opal_list_get_next(item)) {
        auto* selected = reinterpret_cast<mca_btl_base_selected_module_t*>(item);
        if (selected->btl_component->btl_version.mca_component_name == name) {
            return selected->btl_module;
        }
    }
    return nullptr;
}

mca_btl_base_endpoint_t* find_endpoint(const ompi_proc_t* process, mca_btl_base_module_t* btl) {
    auto* all =
        static_cast<mca_bml_base_endpoint_t*>(process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_BML]);
    const mca_bml_base_btl_t* found =
        all ? mca_bml_base_btl_array_find(&all->btl_send, btl) : nullptr;
    return found ? found->btl_endpoint : nullptr;
}

std::vector<ompi_proc_t*> local_ranks_among(std::span<ompi_proc_t*> processes) {
    const ompi_proc_t* self = ompi_proc_local();
    std::vector<ompi_proc_t*> local;
    std::ranges::copy_if(processes, std::back_inserter(local), [&](const ompi_proc_t* process) {
        return process->super.proc_name.jobid == self->super.proc_name.jobid &&
               (process == self || OPAL_PROC_ON_LOCAL_NODE(process->super.proc_flags));
    });
    std::ranges::sort(local, {}, [](const ompi_proc_t* one) { return one->super.proc_name.vpid; });
    return local;
}

// Where it lacks the kernel's help, 4.1's BTL makes a get of sends, and its limits do not tell.
bool emulates_single_copy() {
    constexpr int kEmulated = 4;
    const mca_base_var_t* mechanism = find_variable("btl_vader_single_copy_mechanism");
    return mechanism && value_of<int>(*mechanism) == kEmulated;
}

}  // namespace

bool SharedMemoryBtl::is_running() { return find_btl() != nullptr; }

// The BTL numbers its endpoints in the order that it is given them, so all are added at once.
std::vector<SharedMemoryBtl::LocalRank> SharedMemoryBtl::open(
    std::span<ompi_proc_t*> processes, uint8_t first_tag, uint8_t last_tag,
    mca_btl_base_module_recv_cb_fn_t receive) {
    module_ = find_btl();
    if (!module_) return {};
    const std::vector<ompi_proc_t*> local = local_ranks_among(processes);
    const size_t expected = opal_process_info.num_local_peers + 1;
    if (local.size() < expected) {
        throw Error(
            fmt::format("Open MPI named {} of this host's {} ranks", local.size(), expected));
    }
    if (!module_->btl_sendi) throw Error("its BTL has no immediate send");
    for (unsigned tag = first_tag; tag <= last_tag; ++tag) {
        const auto taken = mca_btl_base_active_message_trigger[tag].cbfunc;
        if (taken && taken != receive) throw Error(fmt::format("BTL tag {:#x} is taken", tag));
    }

    // It outranks ours, which would then be given none of the host's ranks.
    if (mca_btl_base_module_t* smcuda = find_btl("smcuda"))
        smcuda->btl_exclusivity = MCA_BTL_EXCLUSIVITY_LOW;
    added_ = local;
    opal_bitmap_t reachable;
    OBJ_CONSTRUCT(&reachable, opal_bitmap_t);
    opal_bitmap_init(&reachable, static_cast<int>(added_.size()));
    mca_bml.bml_add_procs(added_.size(), added_.data(), &reachable);
    OBJ_DESTRUCT(&reachable);
    for (unsigned tag = first_tag; tag <= last_tag; ++tag) {
        mca_bml.bml_register(tag, receive, nullptr);
    }

    std::vector<LocalRank> ranks;
    ranks.reserve(local.size());
    for (const ompi_proc_t* process : local) {
        ranks.push_back(
            {to_process_name(process->super.proc_name), find_endpoint(process, module_)});
    }
    return ranks;
}

void SharedMemoryBtl::close(std::span<ompi_proc_t*> processes) {
    for (ompi_proc_t* process : processes) {
        if (std::erase(added_, process) != 0) mca_bml.bml_del_procs(1, &process);
    }
}

bool SharedMemoryBtl::has_single_copy() const {
    return (module_->btl_flags & MCA_BTL_FLAGS_GET) && module_->btl_get &&
           module_->btl_get_limit > module_->btl_max_send_size && !emulates_single_copy();
}

// The BTL needs no local registration.
SharedMemoryBtl::Copy SharedMemoryBtl::copy(mca_btl_base_endpoint_t* endpoint, void* to,
                                            uint64_t from, void* key, size_t size) const {
    // Not on the stack, which a late callback would find reused.
    static thread_local Copy outcome;
    const auto completed = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*, void*,
                              mca_btl_base_registration_handle_t*, void*, void*, int status) {
        outcome = status == OPAL_SUCCESS ? Copy::kDone : Copy::kForbidden;
    };
    outcome = Copy::kUnfinished;
    const int status = module_->btl_get(module_, endpoint, to, from, nullptr,
                                        static_cast<mca_btl_base_registration_handle_t*>(key), size,
                                        0, MCA_BTL_NO_ORDER, completed, nullptr, nullptr);
    return status < 0 ? Copy::kForbidden : outcome;
}

}  // namespace openib::patches
