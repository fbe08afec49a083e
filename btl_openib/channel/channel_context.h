// What the channels and transfers of all peers share. Used under the data lock.
#pragma once

#include "btl_openib/channel/mailbox.h"
#include "btl_openib/channel/send_pools.h"
#include "btl_openib/link/link.h"

namespace openib {

// The links to one peer, oldest first.
using Links = std::vector<std::unique_ptr<Link>>;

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
