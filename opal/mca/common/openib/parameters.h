// A job's settings, from our MCA parameters and from what Open MPI and the launcher allow.
#pragma once

#include "btl_openib/fabric/card.h"
#include "opal/mca/common/openib/settings.h"

namespace openib {

// Those of all three components, but for the ones that Open MPI gives every BTL.
void register_parameters();

// Throws Error naming the parameter and the bad field. Reports by itself what it merely adjusts.
Settings read_settings();

void report_misspellings();

// Sets `latency` and `bandwidth` if the user rated any port of `card` by latency_X or bandwidth_X,
// whose names depend on the ports found. Throws like read_settings.
void read_port_ratings(const Card& card, Settings& settings);

bool verbose_was_requested();

}  // namespace openib
