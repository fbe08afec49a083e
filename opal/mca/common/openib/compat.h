// Open MPI's internal interfaces, and the differences between those of 4.1, 5.0 and 6.0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "btl_openib/base/host.h"
#include "opal/mca/common/openib/patches/ompi_headers.h"

namespace openib {

inline ProcessName to_process_name(opal_process_name_t name) { return {name.jobid, name.vpid}; }
inline opal_process_name_t to_opal_name(ProcessName name) { return {name.job, name.rank}; }

// In a dense group, without creating the member's ompi_proc_t.
inline ProcessName member_name(ompi_group_t* group, int rank) {
    ompi_proc_t* member = OMPI_GROUP_IS_DENSE(group) ? group->grp_proc_pointers[rank]
                                                     : ompi_group_peer_lookup(group, rank);
    return to_process_name(ompi_proc_is_sentinel(member)
                               ? ompi_proc_sentinel_to_name(reinterpret_cast<uintptr_t>(member))
                               : member->super.proc_name);
}

// The launcher's key-value store; callable from any thread. With `wait_seconds` of 0, modex_get
// looks only at what this host already holds. It gives a string as its bytes.
bool modex_put(const std::string& key, ByteView value);
enum class ModexCache : uint8_t { kUse, kRefresh };
std::optional<Bytes> modex_get(ProcessName process, const std::string& key, int wait_seconds,
                               ModexCache cache = ModexCache::kUse);

// Under 5.0's launcher, a modex_get that does not wait misses other hosts' keys even after a fence
// that collects them.
inline constexpr bool kHostHoldsCollectedData = OMPI_MAJOR_VERSION == 4;

// Null unless it is registered.
inline const mca_base_var_t* find_variable(const std::string& full_name) {
    int index = -1;
    const mca_base_var_t* variable = nullptr;
    const bool found = mca_base_var_find_by_name(full_name.c_str(), &index) == OPAL_SUCCESS &&
                       mca_base_var_get(index, &variable) == OPAL_SUCCESS;
    return found ? variable : nullptr;
}

// Its storage is declared as a union, but is only as large and as aligned as its own type.
template <class Type>
Type& value_of(const mca_base_var_t& variable) {
    return *reinterpret_cast<Type*>(variable.mbv_storage);
}

// An entry of framework_static_components, which 6.0 makes a pointer to a pointer.
inline const mca_base_component_t& static_component(const mca_base_component_t* entry) {
    return *entry;
}
inline const mca_base_component_t& static_component(const mca_base_component_t** entry) {
    return **entry;
}

uint32_t own_job_size();
std::string host_name_of(const opal_proc_t* process);

// True from early in MPI_Finalize. Callable from any thread.
inline bool mpi_is_finalized() {
    int finalized = 0;
    PMPI_Finalized(&finalized);
    return finalized != 0;
}

// Whether two threads can be in MPI at once. 4.1's opal_using_threads() is true of
// MPI_THREAD_FUNNELED too, which coarrays and OpenMP programs ask for.
inline bool calls_can_overlap() {
#if OMPI_MAJOR_VERSION == 4
    return ompi_mpi_thread_multiple;
#else
    return opal_using_threads();
#endif
}

// How many times this process has finalized Open MPI and started it again, as MPI-4 allows.
unsigned instance_number();

// From 5.0 on, Open MPI leaves the launcher before it closes the BTLs. This has it call `close`
// before that, once all that it starts from now on has ended. On 4.1 it does nothing.
void close_before_launcher(void (*close)(void* unused));

// 6.0's windows take MPI-4's large counts.
#if OMPI_MAJOR_VERSION < 6
#define OPENIB_OSC_INTERFACE_VERSION OMPI_OSC_BASE_VERSION_3_0_0
inline constexpr int kOscInterface = 3;
using OscCount = int;
using OscUnit = int;
#else
#define OPENIB_OSC_INTERFACE_VERSION OMPI_OSC_BASE_VERSION_4_0_0
inline constexpr int kOscInterface = 4;
using OscCount = size_t;
using OscUnit = ptrdiff_t;
#endif

inline constexpr bool kBuiltWithCuda = OPAL_CUDA_SUPPORT;

#if OMPI_MAJOR_VERSION == 4

#define OPENIB_BTL_INTERFACE_VERSION MCA_BTL_BASE_VERSION_3_1_0
inline constexpr uint32_t kRemoteCompletionFlag = 0;

inline constexpr bool kBuiltWithUlfm = false;
inline bool ulfm_enabled() { return false; }
inline uint32_t context_id(const ompi_communicator_t* communicator) {
    return communicator->c_contextid;
}

// `data` is aligned to 8 and need only last for the call.
inline void deliver_to_upper_layer(mca_btl_base_module_t* module,
                                   mca_btl_base_endpoint_t* /*endpoint*/, mca_btl_base_tag_t tag,
                                   const void* data, size_t size) {
    mca_btl_base_segment_t segment;
    segment.seg_addr.pval = const_cast<void*>(data);
    segment.seg_len = size;
    mca_btl_base_descriptor_t descriptor;  // receivers read only the segments
    descriptor.des_segments = &segment;
    descriptor.des_segment_count = 1;
    const auto& trigger = mca_btl_base_active_message_trigger[tag];
    trigger.cbfunc(module, tag, &descriptor, trigger.cbdata);
}

// A BTL's receive callback for `void Receive(uint8_t tag, ByteView first_segment)`.
template <auto Receive>
void btl_receive_entry(mca_btl_base_module_t* /*module*/, mca_btl_base_tag_t tag,
                       mca_btl_base_descriptor_t* descriptor, void* /*context*/) {
    const mca_btl_base_segment_t& segment = descriptor->des_segments[0];
    Receive(tag, {static_cast<const std::byte*>(segment.seg_addr.pval), segment.seg_len});
}

inline void signal_waiter(ompi_wait_sync_t& sync) {
    pthread_mutex_lock(&sync.lock);
    pthread_cond_signal(&sync.condition);
    pthread_mutex_unlock(&sync.lock);
}

inline constexpr std::string_view kSharedMemoryBtl = "vader";
inline constexpr uint32_t kConvertorOnDevice = CONVERTOR_CUDA;
inline constexpr uint32_t kConvertorAsksNoDevice = CONVERTOR_SKIP_CUDA_INIT;
inline constexpr uint32_t kMtlExtendedContextFlag = 0;

inline bool buffers_may_be_on_devices() { return kBuiltWithCuda && opal_cuda_support; }
// Its pml/ob1 copies all GPU memory through the convertor.
inline void offer_gpu_gets(mca_btl_base_module_t& /*module*/) {}

// Set for a communicator whose context_id differs between its processes.
inline std::optional<std::pair<uint64_t, uint64_t>> extended_context_id(
    const ompi_communicator_t* /*communicator*/) {
    return std::nullopt;
}

// mtl_init for `mca_mtl_base_module_t* Init(bool mpi_threads)`.
template <auto Init>
mca_mtl_base_module_t* mtl_init_entry(bool /*progress_threads*/, bool mpi_threads) {
    return Init(mpi_threads);
}

#else

#define OPENIB_BTL_INTERFACE_VERSION MCA_BTL_BASE_VERSION_3_3_0
inline constexpr uint32_t kRemoteCompletionFlag = MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION;

// Empty for a job that Open MPI has not met. Callable from any thread.
std::optional<pmix_proc_t> to_pmix_name(ProcessName process);

inline constexpr bool kBuiltWithUlfm = OPAL_ENABLE_FT_MPI;
inline bool ulfm_enabled() {
#if OPAL_ENABLE_FT_MPI
    return ompi_ftmpi_enabled;
#else
    return false;
#endif
}
inline uint32_t context_id(const ompi_communicator_t* communicator) {
    return ompi_comm_get_local_cid(communicator);
}

inline void deliver_to_upper_layer(mca_btl_base_module_t* module, mca_btl_base_endpoint_t* endpoint,
                                   mca_btl_base_tag_t tag, const void* data, size_t size) {
    mca_btl_base_segment_t segment;
    segment.seg_addr.pval = const_cast<void*>(data);
    segment.seg_len = size;
    const auto& trigger = mca_btl_base_active_message_trigger[tag];
    const mca_btl_base_receive_descriptor_t descriptor{endpoint, &segment, 1, tag, trigger.cbdata};
    trigger.cbfunc(module, &descriptor);
}

template <auto Receive>
void btl_receive_entry(mca_btl_base_module_t* /*module*/,
                       const mca_btl_base_receive_descriptor_t* descriptor) {
    const mca_btl_base_segment_t& segment = descriptor->des_segments[0];
    Receive(descriptor->tag,
            {static_cast<const std::byte*>(segment.seg_addr.pval), segment.seg_len});
}

inline void signal_waiter(ompi_wait_sync_t& sync) {
    opal_thread_internal_mutex_lock(&sync.lock);
    opal_thread_internal_cond_signal(&sync.condition);
    opal_thread_internal_mutex_unlock(&sync.lock);
}

inline constexpr std::string_view kSharedMemoryBtl = "sm";
inline constexpr uint32_t kConvertorOnDevice = CONVERTOR_ACCELERATOR;
inline constexpr uint32_t kConvertorAsksNoDevice = CONVERTOR_SKIP_ACCELERATOR_INIT;
inline constexpr uint32_t kMtlExtendedContextFlag = MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID;

inline bool buffers_may_be_on_devices() {
    const char* name = opal_accelerator_base_selected_component.base_version.mca_component_name;
    return std::string_view(name) != "null";
}

inline void offer_gpu_gets(mca_btl_base_module_t& module) {
    if (module.btl_flags & MCA_BTL_FLAGS_GET) module.btl_flags |= MCA_BTL_FLAGS_ACCELERATOR_GET;
}

inline std::optional<std::pair<uint64_t, uint64_t>> extended_context_id(
    const ompi_communicator_t* communicator) {
    if (OMPI_COMM_IS_GLOBAL_INDEX(communicator)) return std::nullopt;
    const ompi_comm_extended_cid_t id = communicator->c_contextid;
    return std::pair(id.cid_base, id.cid_sub.u64);
}

template <auto Init>
mca_mtl_base_module_t* mtl_init_entry(bool /*progress_threads*/, bool mpi_threads,
                                      bool* accelerator_support) {
    *accelerator_support = false;
    return Init(mpi_threads);
}

#endif

}  // namespace openib
