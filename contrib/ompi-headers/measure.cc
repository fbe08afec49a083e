// Prints the two settings that only the sizes of the installed structures reveal. It is compiled
// with the least value of each.
#include <cstdio>

#include "opal/mca/common/openib/compat.h"

int main() {
    const size_t more = (ompi_proc_t_class.cls_sizeof - sizeof(ompi_proc_t)) / sizeof(void*);
    std::printf("#define OMPI_PROC_ENDPOINT_TAG_MAX %zu\n", OMPI_PROC_ENDPOINT_TAG_MAX + more);
    std::printf("#define OPAL_HAVE_SYNC_BUILTIN_CSWAP_INT128 %d\n",
                opal_lifo_t_class.cls_sizeof != sizeof(opal_lifo_t) ? 1 : 0);
}
