// Open MPI 4.1 may have PMIx inside one of its components, with no library to link. These take the
// place of the functions that openib calls, and find that copy once Open MPI has loaded it.
#include <dlfcn.h>

#include "opal/mca/common/openib/compat.h"

namespace {

// Some releases give the copy's names a prefix. libopenib.so exports neither form.
template <class Function>
Function* find_embedded(const std::string& name) {
    void* found = dlsym(RTLD_DEFAULT, ("OPAL_MCA_PMIX3X_" + name).c_str());
    return reinterpret_cast<Function*>(found ? found : dlsym(RTLD_DEFAULT, name.c_str()));
}

}  // namespace

// Callers go on only if PMIx_Initialized says so.
#define OPENIB_EMBEDDED(name) find_embedded<decltype(name)>(#name)

// NOLINTBEGIN(readability-identifier-naming): the names are PMIx's
int PMIx_Initialized() {
    auto* initialized = OPENIB_EMBEDDED(PMIx_Initialized);
    return initialized ? initialized() : 0;
}

pmix_status_t PMIx_Publish_nb(const pmix_info_t info[], size_t ninfo, pmix_op_cbfunc_t cbfunc,
                              void* cbdata) {
    return OPENIB_EMBEDDED(PMIx_Publish_nb)(info, ninfo, cbfunc, cbdata);
}

pmix_status_t PMIx_Lookup_nb(char** keys, const pmix_info_t info[], size_t ninfo,
                             pmix_lookup_cbfunc_t cbfunc, void* cbdata) {
    return OPENIB_EMBEDDED(PMIx_Lookup_nb)(keys, info, ninfo, cbfunc, cbdata);
}

#if PMIX_VERSION_MAJOR < 4
void pmix_value_load(pmix_value_t* v, const void* data, pmix_data_type_t type) {
    OPENIB_EMBEDDED(pmix_value_load)(v, data, type);
}
#endif
// NOLINTEND(readability-identifier-naming)
