// The layers' handle for another process, or for this one.
#pragma once

#include "btl_openib/path/channel.h"

namespace openib {

// One of another job is freed some time after its last Engine::release().
class Peer {
public:
    Peer(ChannelSet& set, ProcessName name, uint32_t index)
        : channel_(set, *this, name, index),
          name(name),
          index(index),
          is_self(name == set.datagrams.self()) {}

private:
    friend class ChannelTable;

    Channel channel_;

public:
    const ProcessName name;
    const uint32_t index;  // small, for a layer's own table; a later peer may get it again
    const bool is_self;
};

}  // namespace openib
