// Open MPI's internal headers, with the macros that keep them from compiling as C++ redefined.
// Include compat.h instead.
#pragma once

#include <hwloc.h>
#include <pmix.h>

#include <string_view>

// The order matters here, and some of these headers have no linkage guards.
// clang-format off
extern "C" {
#include "ompi_config.h"
// Unbalanced in 5.0's headers, and not needed inside this block.
#undef BEGIN_C_DECLS
#undef END_C_DECLS
#define BEGIN_C_DECLS
#define END_C_DECLS

#if OMPI_MAJOR_VERSION >= 6
#define _Static_assert static_assert  // NOLINT: C's name
#define _Alignof alignof  // NOLINT: C's name
// count_disp_array.h passes void* to functions that take typed pointers; these overloads, which
// nothing calls, take it.
extern "C++" {
intptr_t opal_count_array_create(const void*);
intptr_t opal_count_array_create_c(const void*);
intptr_t opal_disp_array_create(const void*);
intptr_t opal_disp_array_create_c(const void*);
}
#endif

#if OMPI_MAJOR_VERSION == 4
// Its atomics in assembly, which aarch64 builds choose, are hidden from C++.
#include "opal/sys/architecture.h"
#if OPAL_ASSEMBLY_BUILTIN == OPAL_BUILTIN_NO
#undef OPAL_ASSEMBLY_BUILTIN
#define OPAL_ASSEMBLY_BUILTIN OPAL_BUILTIN_GCC
#endif
#include "opal/threads/thread_usage.h"
// The original converts void* to void** implicitly.
#undef OPAL_THREAD_COMPARE_EXCHANGE_STRONG_PTR
#define OPAL_THREAD_COMPARE_EXCHANGE_STRONG_PTR(target, expected, value) \
    opal_thread_compare_exchange_strong_ptr((volatile intptr_t*)(target), (void**)(expected), \
                                            (void*)(value))
#include "opal/mca/installdirs/installdirs.h"
#include "opal/mca/pmix/pmix.h"
#include "opal/runtime/opal_params.h"
#else
#if !__has_include(MCA_threads_base_include_HEADER)
static_assert(std::string_view(MCA_threads_base_include_HEADER).ends_with("pthreads_threads.h"),
              "this Open MPI does not use pthreads; configure with --with-ompi-source=DIR");
#undef MCA_threads_base_include_HEADER
#undef MCA_threads_mutex_base_include_HEADER
#undef MCA_threads_tsd_base_include_HEADER
#define MCA_threads_base_include_HEADER "opal/mca/common/openib/patches/thread_layer.h"
#define MCA_threads_mutex_base_include_HEADER MCA_threads_base_include_HEADER
#define MCA_threads_tsd_base_include_HEADER MCA_threads_base_include_HEADER
#endif
#include "opal/mca/accelerator/base/base.h"
#include "opal/mca/pmix/pmix-internal.h"
#include "opal/runtime/opal_params_core.h"
#endif

#include "opal/datatype/opal_convertor.h"
#include "opal/mca/base/mca_base_component_repository.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/btl/base/base.h"
#include "opal/mca/hwloc/base/base.h"
#include "opal/mca/memory/base/base.h"
#include "opal/mca/mpool/base/base.h"
#include "opal/mca/patcher/patcher.h"
#include "opal/memoryhooks/memory.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/output.h"
#include "opal/util/proc.h"

// 5.0's communicator.h converts void* to void** implicitly.
#include "opal/class/opal_hash_table.h"
#define opal_hash_table_get_value_ptr(table, key, size, result) \
    opal_hash_table_get_value_ptr(table, key, size, (void**)(result))
#include "ompi/communicator/communicator.h"
#undef opal_hash_table_get_value_ptr
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/bml/bml.h"
#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/hook/base/base.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/base/pml_base_request.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/mca/osc/base/base.h"
#include "ompi/message/message.h"
#include "ompi/proc/proc.h"
#include "ompi/request/request.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/runtime/params.h"
#include "ompi/win/win.h"
}
// clang-format on
