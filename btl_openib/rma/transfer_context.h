// What the transfers of all peers share. Used under the data lock.
#pragma once

#include <array>

#include "btl_openib/channel/channel_context.h"
#include "btl_openib/fabric/remote_hosts.h"

namespace openib {

struct TransferContext {
    const Config& config;
    Counters& counters;
    SendPools& pools;
    Mailbox& mailbox;
    RegistrationCache& cache;
    RemoteHosts& hosts;
    const Adapter* atomic_adapter = nullptr;
    size_t most_rails = 1;
    std::array<size_t, kMaxPorts> bytes_in_flight{};  // by local port
};

}  // namespace openib
