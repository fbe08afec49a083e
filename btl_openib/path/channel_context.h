// What the channels and transfers of all peers share. Used under the data lock.
#pragma once

#include "btl_openib/link/link.h"
#include "btl_openib/path/mailbox.h"
#include "btl_openib/path/send_pools.h"

namespace openib {

struct ChannelContext {
    const Config& config;
    Counters& counters;
    SendPools& pools;
    Mailbox& mailbox;
    Provisioner& provisioner;
    const Slab& probe;  // a word that peers read to confirm their puts
    const std::vector<Port>& ports;
    size_t spare_mirror_slots;  // what we can still afford for writing to peers' rings
};

}  // namespace openib
