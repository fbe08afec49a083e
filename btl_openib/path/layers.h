// The layers above the engine, by their tags. Changed under the data lock.
#pragma once

#include <algorithm>
#include <array>
#include <list>

#include "btl_openib/base/host.h"

namespace openib {

class Peer;

// Each function gets `context`. None is called with an engine's lock held, except as noted, and
// all but `deliver` may be null.
struct Layer {
    uint8_t first_tag = 0;
    uint8_t last_tag = 0;
    void* context = nullptr;
    // The bytes are aligned to 8 and last for the call. Background tags are delivered one at a
    // time, from progress() or on the background thread.
    void (*deliver)(void*, Peer&, uint8_t tag, ByteView) = nullptr;
    // Runs from progress(), before the peer's operations complete as failed.
    void (*on_peer_lost)(void*, Peer&) = nullptr;
    // Makes it the owner of progress: it alone calls progress(), and all others poll through this.
    // Of several, the one with the highest tags counts.
    int (*poll)() = nullptr;
    // While the first gives true, under the data lock, and foreground messages wait for the
    // application, the background thread calls the second, and again soon if that gives true.
    bool (*wants_waiting_messages)(void*) = nullptr;
    bool (*take_waiting_messages)(void*) = nullptr;
};

class Layers {
public:
    // Replaces the layer with the same first tag.
    void add(const Layer& layer) {
        remove(layer.first_tag);
        all_.push_back(layer);
        std::fill(&by_tag_[layer.first_tag], &by_tag_[layer.last_tag] + 1,
                  Handler{layer.deliver, layer.context});
        choose_owner();
    }

    void remove(uint8_t first_tag) {
        const auto found = std::ranges::find(all_, first_tag, &Layer::first_tag);
        if (found == all_.end()) return;
        std::fill(&by_tag_[first_tag], &by_tag_[found->last_tag] + 1, Handler{});
        all_.erase(found);
        choose_owner();
    }

    // A message whose layer has shut down is dropped.
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes) const {
        const Handler& handler = by_tag_[tag];
        if (handler.deliver) handler.deliver(handler.context, peer, tag, bytes);
    }

    const std::vector<Layer>& all() const { return all_; }
    // Null if there is none.
    auto owner_of_progress() const { return __atomic_load_n(&poll_, __ATOMIC_RELAXED); }

private:
    struct Handler {
        decltype(Layer::deliver) deliver = nullptr;
        void* context = nullptr;
    };

    void choose_owner() {
        std::ranges::sort(all_, std::greater(), &Layer::first_tag);
        const auto owner = std::ranges::find_if(all_, &Layer::poll);
        __atomic_store_n(&poll_, owner == all_.end() ? nullptr : owner->poll, __ATOMIC_RELAXED);
    }

    decltype(Layer::poll) poll_ = nullptr;
    std::array<Handler, 256> by_tag_{};
    std::vector<Layer> all_;
};

}  // namespace openib
