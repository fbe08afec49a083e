// Gives the engine's background messages to the process's windows.
#pragma once

#include <functional>
#include <unordered_map>

#include "btl_openib/window/window.h"

namespace openib::window {

// Thread safe. An engine has at most one, which outlives its windows.
class Dispatcher {
public:
    // `on_malformed` is told who sent a message that cannot be read, on any thread.
    Dispatcher(Engine& engine, std::function<void(ProcessName)> on_malformed);
    Dispatcher(const Dispatcher&) = delete;
    Dispatcher& operator=(const Dispatcher&) = delete;
    ~Dispatcher();

    void add(uint64_t id, Window& window);
    // Waits for a delivery that is under way.
    void remove(uint64_t id);

    // The engine's handler.
    void deliver(Peer& peer, uint8_t tag, ByteView bytes);

    Engine& engine;
    DeferredLock deferred_lock;

private:
    static status::Entries status();

    std::function<void(ProcessName)> on_malformed_;
    SpinLock lock_;  // held throughout a delivery, and taken before any lock of a window
    std::unordered_map<uint64_t, Window*> windows_;
    status::Rows<Window*> shown_;
    uint64_t recent_id_ = 0;
    Window* recent_ = nullptr;
    status::Board board_{entries_of(status::place_of(*this), status())};
};

}  // namespace openib::window
