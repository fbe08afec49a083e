// mca_mtl_openib.so: the component that Open MPI finds, filled in by libopenib.so.
#include "opal/mca/common/openib/stub.h"

extern "C" {
[[gnu::visibility("default")]] mca_mtl_base_component_t mca_mtl_openib_component;
}

namespace {

// Open MPI's version macro sets only some of the fields.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

[[gnu::constructor]] void load() {
    auto& component = mca_mtl_openib_component;
    component.mtl_version = {MCA_MTL_BASE_VERSION_2_0_0};
    openib::load_component(component, component.mtl_version, "openib_fill_mtl_component");
}

}  // namespace
