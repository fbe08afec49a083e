#include "btl_openib/window/dispatcher.h"

namespace openib::window {

Dispatcher::Dispatcher(Engine& engine, std::function<void(ProcessName)> on_malformed)
    : engine(engine), on_malformed_(std::move(on_malformed)) {
    const auto handle = [](void* self, Peer& peer, uint8_t tag, ByteView bytes) {
        static_cast<Dispatcher*>(self)->deliver(peer, tag, bytes);
    };
    engine.add_layer({kRequestTag, kNoticeTag, this, handle});
}

Dispatcher::~Dispatcher() { engine.remove_layer(kRequestTag); }

void Dispatcher::add(Window& window) {
    const std::lock_guard hold(lock_);
    windows_.edit([&](auto& all) {
        all.insert(std::ranges::lower_bound(all, window.id(), {}, &Window::id), &window);
    });
}

void Dispatcher::remove(Window& window) {
    const std::lock_guard hold(lock_);
    windows_.edit([&](auto& all) { std::erase(all, &window); });
    recent_ = nullptr;
}

void Dispatcher::deliver(Peer& peer, uint8_t tag, ByteView bytes) {
    const auto header = read_plain<Header>(bytes);
    if (header) [[likely]] {
        const std::lock_guard hold(lock_);
        if (!recent_ || recent_->id() != header->window) {
            auto* found = std::ranges::lower_bound(windows_, header->window, {}, &Window::id);
            // A notice can outlive its window.
            if (found == windows_.end() || (*found)->id() != header->window) return;
            recent_ = *found;
        }
        if (recent_->on_message(peer, tag, *header, bytes.subspan(sizeof(Header)))) return;
    }
    on_malformed_(peer.name);
}

}  // namespace openib::window
