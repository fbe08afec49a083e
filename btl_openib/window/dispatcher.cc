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

void Dispatcher::add(uint64_t id, Window& window) {
    const std::lock_guard hold(lock_);
    windows_[id] = &window;
    shown_.push_back(&window);
}

void Dispatcher::remove(uint64_t id) {
    const std::lock_guard hold(lock_);
    if (const auto removed = windows_.extract(id))
        shown_.edit([&](auto& all) { std::erase(all, removed.mapped()); });
    recent_ = nullptr;
}

void Dispatcher::deliver(Peer& peer, uint8_t tag, ByteView bytes) {
    const auto header = read_plain<Header>(bytes);
    if (header) [[likely]] {
        const std::lock_guard hold(lock_);
        if (!recent_ || recent_id_ != header->window) {
            const auto found = windows_.find(header->window);
            if (found == windows_.end()) return;  // a notice can outlive its window
            std::tie(recent_id_, recent_) = *found;
        }
        if (recent_->on_message(peer, tag, *header, bytes.subspan(sizeof(Header)))) return;
    }
    on_malformed_(peer.name);
}

}  // namespace openib::window
