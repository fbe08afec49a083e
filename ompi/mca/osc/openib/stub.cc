// mca_osc_openib.so: the component that Open MPI finds, filled in by libopenib.so.
#include "opal/mca/common/openib/stub.h"

extern "C" {
[[gnu::visibility("default")]] ompi_osc_base_component_t mca_osc_openib_component;
}

namespace {

// Open MPI's version macro sets only some of the fields.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

[[gnu::constructor]] void load() {
    auto& component = mca_osc_openib_component;
    component.osc_version = {OPENIB_OSC_INTERFACE_VERSION};
    openib::load_component(component, component.osc_version, "openib_fill_osc_component");
}

}  // namespace
