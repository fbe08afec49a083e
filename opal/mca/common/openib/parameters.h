// The btl_openib_* MCA parameters, apart from those of mca_btl_base_param_register.
#pragma once

#include "btl_openib/fabric/card.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/settings.h"

namespace openib {

// For each component's register function. The parameters outlive either component's close.
void register_parameters(const mca_base_component_t* component);

// Throws Error naming the parameter and the bad field. Reports by itself what it merely adjusts.
Settings read_settings();

// Among the parameters of the components that are open by now.
void report_misspellings();

// Sets `latency` and `bandwidth` if the user rated any port of `card` by latency_X or bandwidth_X,
// whose names depend on the ports found. Throws like read_settings.
void read_port_ratings(const Card& card, Settings& settings);

// Whether the user's `btl` list, or `mtl` list, includes openib by name.
bool btl_was_requested();
bool mtl_was_requested();

bool verbose_was_requested();

}  // namespace openib
