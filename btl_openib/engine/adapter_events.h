// What adapters report apart from completions. Used under the engine's lock.
#pragma once

#include "btl_openib/engine/inbound.h"

namespace openib {

// Reads and acts on all of the adapter's asynchronous events.
void handle_adapter_events(Core& core, Inbound& inbound, DeviceQueues& queues);

// Reads the port's state again, and fails the links that it no longer supports.
void follow_port(Core& core, Port& port);

// Stops using an adapter for good.
void retire_adapter(Core& core, DeviceQueues& queues, const std::string& cause);

}  // namespace openib
