// What libopenib.so exports for the stubs. A stub passes its component with the names and versions
// already set; these add the functions. The component lasts as long as the process.
#pragma once

#include "opal/mca/common/openib/compat.h"

extern "C" {
[[gnu::visibility("default")]] void openib_fill_btl_component(mca_btl_base_component_t* component);
[[gnu::visibility("default")]] void openib_fill_mtl_component(mca_mtl_base_component_t* component);
[[gnu::visibility("default")]] void openib_fill_osc_component(ompi_osc_base_component_t* component);
}
