// Where a verb blocks on hardware. The caller holds no context's mutex, so traffic goes on.
#pragma once

#include "contrib/softhca/context.h"

namespace softhca {

// Queues one command with the firmware of the context's adapter, and sleeps until it is done.
void await_command(Context& context);

// Sleeps for as long as registering that many pages takes.
void await_registration(Context& context, uint64_t pages);

// Throws ETIMEDOUT if the port resolves its neighbours, and this one does not answer in time.
// An address that the port would refuse is left for the caller to refuse.
void await_neighbour(Context& context, const ibv_ah_attr& address);

// Sleeps if a fault of this kind strikes.
void await_fault(Context& context, FaultKind kind);

}  // namespace softhca
