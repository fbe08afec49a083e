// Stands in for the file that Open MPI's configure writes, with the macros that its headers read.
// Those here hold for GCC and Clang on 64-bit Linux; make-headers writes the rest.
#ifndef OPAL_CONFIG_H
#define OPAL_CONFIG_H

// clang-format off
#include "opal_config_top.h"
#include "opal_installation.h"
// clang-format on

#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif

#define HAVE_ARPA_INET_H 1
#define HAVE_INTTYPES_H 1
#define HAVE_NETINET_IN_H 1
#define HAVE_STRINGS_H 1
#define HAVE_SYS_PARAM_H 1
#define HAVE_SYS_SELECT_H 1
#define HAVE_SYS_SOCKET_H 1
#define HAVE_SYS_TIME_H 1
#define HAVE_SYS_TYPES_H 1
#define HAVE_SYS_UIO_H 1
#define HAVE_SYS_UN_H 1
#define HAVE_UNISTD_H 1

#define HAVE_ASPRINTF 1
#define HAVE_DECL_AF_INET6 1
#define HAVE_DECL_AF_UNSPEC 1
#define HAVE_DECL_PF_INET6 1
#define HAVE_DECL_PF_UNSPEC 1
#define HAVE_DECL___FUNC__ 1
#define HAVE_INTPTR_T 1
#define HAVE_LONG_LONG 1
#define HAVE_SNPRINTF 1
#define HAVE_SOCKLEN_T 1
#define HAVE_STRUCT_SOCKADDR_IN 1
#define HAVE_STRUCT_SOCKADDR_IN6 1
#define HAVE_STRUCT_SOCKADDR_STORAGE 1
#define HAVE_UINTPTR_T 1
#define HAVE_UNIX_BYTESWAP 1
#define HAVE_VASPRINTF 1
#define HAVE_VSNPRINTF 1
#define HAVE___INT128 1

#define SIZEOF_INT 4
#define SIZEOF_LONG 8
#define SIZEOF_LONG_LONG 8
#define SIZEOF_SIZE_T 8
#define SIZEOF_SSIZE_T 8
#define SIZEOF_VOID_P 8

#define OPAL_HAVE_ATTRIBUTE_ALIGNED 1
#define OPAL_HAVE_ATTRIBUTE_ALWAYS_INLINE 1
#define OPAL_HAVE_ATTRIBUTE_COLD 1
#define OPAL_HAVE_ATTRIBUTE_CONST 1
#define OPAL_HAVE_ATTRIBUTE_CONSTRUCTOR 1
#define OPAL_HAVE_ATTRIBUTE_DESTRUCTOR 1
#define OPAL_HAVE_ATTRIBUTE_EXTENSION 1
#define OPAL_HAVE_ATTRIBUTE_FORMAT 1
#define OPAL_HAVE_ATTRIBUTE_FORMAT_FUNCPTR 1
#define OPAL_HAVE_ATTRIBUTE_HOT 1
#define OPAL_HAVE_ATTRIBUTE_MALLOC 1
#define OPAL_HAVE_ATTRIBUTE_MAY_ALIAS 1
#define OPAL_HAVE_ATTRIBUTE_NOINLINE 1
#define OPAL_HAVE_ATTRIBUTE_NONNULL 1
#define OPAL_HAVE_ATTRIBUTE_NORETURN 1
#define OPAL_HAVE_ATTRIBUTE_NORETURN_FUNCPTR 1
#define OPAL_HAVE_ATTRIBUTE_NO_INSTRUMENT_FUNCTION 1
#define OPAL_HAVE_ATTRIBUTE_PACKED 1
#define OPAL_HAVE_ATTRIBUTE_PURE 1
#define OPAL_HAVE_ATTRIBUTE_SENTINEL 1
#define OPAL_HAVE_ATTRIBUTE_UNUSED 1
#define OPAL_HAVE_ATTRIBUTE_VISIBILITY 1
#define OPAL_HAVE_ATTRIBUTE_WARN_UNUSED_RESULT 1
#define OPAL_HAVE_ATTRIBUTE_WEAK_ALIAS 1
#define OPAL_HAVE_ATTRIBUTE_OPTNONE 0
#define OMPI_CXX_HAVE_BUILTIN_EXPECT 1
#define OMPI_CXX_HAVE_BUILTIN_PREFETCH 1
#define OPAL_C_HAVE_BUILTIN_EXPECT 1
#define OPAL_C_HAVE_BUILTIN_PREFETCH 1
#define OPAL_C_HAVE__THREAD_LOCAL 1
#define OPAL_C_HAVE___THREAD 1
#define OPAL_HAVE_BROKEN_QSORT 0

// Every kind of atomic has the same layout, and only the compiler's built-in ones compile as C++.
#define OPAL_C_GCC_INLINE_ASSEMBLY 1
#define OPAL_ASSEMBLY_BUILTIN OPAL_BUILTIN_GCC
#define OPAL_USE_ASM_ATOMICS 0
#define OPAL_USE_C11_ATOMICS 0
#define OPAL_USE_GCC_BUILTIN_ATOMICS 1
#define OPAL_HAVE_C11_CSWAP_INT128 0
#define OPAL_HAVE_GCC_BUILTIN_CSWAP_INT128 0
#if defined(__x86_64__)
#define OPAL_ASSEMBLY_ARCH OPAL_X86_64
#elif defined(__aarch64__)
#define OPAL_ASSEMBLY_ARCH OPAL_ARM64
#elif defined(__powerpc64__)
#define OPAL_ASSEMBLY_ARCH OPAL_POWERPC64
#else
#define OPAL_ASSEMBLY_ARCH OPAL_BUILTIN_GCC
#endif

// bml/r2 is configured before every other user of a process's endpoints.
#define OMPI_PROC_ENDPOINT_TAG_BML 0
#define MCA_ompi_mtl_DIRECT_CALL 0
#define MCA_ompi_pml_DIRECT_CALL 0

// 4.1 only. openib calls neither library through Open MPI, so even where Open MPI has a copy of
// its own, the system's headers serve for the names of their types.
#define MCA_event_IMPLEMENTATION_HEADER "opal/mca/event/external/external.h"
#define MCA_hwloc_IMPLEMENTATION_HEADER "opal/mca/hwloc/external/external.h"
#define MCA_hwloc_external_header <hwloc.h>
#define MCA_rte_IMPLEMENTATION_HEADER "ompi/mca/rte/orte/rte_orte.h"
#define OMPI_RTE_ORTE 1

#include "opal_config_bottom.h"
#endif
