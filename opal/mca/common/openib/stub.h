// What the files that Open MPI loads share. They link no Open MPI library, so they load under any
// series and can say what is wrong before a second copy of Open MPI is pulled in.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib {

// Returns libopenib.so's function `name`, or says why not and returns null.
void* find_entry_point(const char* name);

// Has libopenib.so fill in `component`, which begins with `header`; failing that, it declines.
template <typename Component>
void load_component(Component& component, mca_base_component_t& header, const char* entry_point) {
    strcpy(header.mca_component_name, "openib");
    header.mca_component_major_version = OMPI_MAJOR_VERSION;
    header.mca_component_minor_version = OMPI_MINOR_VERSION;
    header.mca_component_release_version = OMPI_RELEASE_VERSION;
    if (auto* fill = reinterpret_cast<void (*)(Component*)>(find_entry_point(entry_point))) {
        fill(&component);
    } else {
        header.mca_register_component_params = []() -> int { return OPAL_ERR_NOT_AVAILABLE; };
    }
}

}  // namespace openib
