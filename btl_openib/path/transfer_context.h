// What the transfers of all peers share. Used under the data lock.
#pragma once

#include <array>
#include <optional>

#include "btl_openib/fabric/remote_hosts.h"
#include "btl_openib/path/send_resources.h"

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
    std::optional<uint8_t> only_port{};               // see Engine::confine_transfers
};

}  // namespace openib
