// mca_btl_openib.so: the component that Open MPI finds, filled in by libopenib.so.
#include "opal/mca/common/openib/stub.h"

extern "C" {
[[gnu::visibility("default")]] mca_btl_base_component_t mca_btl_openib_component;
}

namespace {

// Open MPI's version macro sets only some of the fields.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

[[gnu::constructor]] void load() {
    auto& component = mca_btl_openib_component;
    component.btl_version = {OPENIB_BTL_INTERFACE_VERSION};
    openib::load_component(component, component.btl_version, "openib_fill_btl_component");
}

}  // namespace
