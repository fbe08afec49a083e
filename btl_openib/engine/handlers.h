// Who gets the messages of each tag.
#pragma once

#include <array>

#include "btl_openib/base/host.h"

namespace openib {

struct Peer;

// Called with no engine lock held. The bytes are aligned to 8 and last for the call.
struct Handler {
    void (*deliver)(void* context, Peer&, uint8_t tag, ByteView) = nullptr;
    void* context = nullptr;
};

class HandlerTable {
public:
    void set(uint8_t first_tag, uint8_t last_tag, Handler handler) {
        std::fill(&by_tag_[first_tag], &by_tag_[last_tag] + 1, handler);
    }

    // A message whose layer has shut down is dropped.
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes) const {
        const Handler& handler = by_tag_[tag];
        if (handler.deliver) handler.deliver(handler.context, peer, tag, bytes);
    }

private:
    std::array<Handler, 256> by_tag_{};
};

}  // namespace openib
