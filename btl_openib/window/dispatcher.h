// Gives the engine's background messages to the process's windows.
#pragma once

#include <functional>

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

    void add(Window& window);
    // Waits for a delivery that is under way.
    void remove(Window& window);

    // The engine's handler.
    void deliver(Peer& peer, uint8_t tag, ByteView bytes);

    Engine& engine;
    DeferredLock deferred_lock;

private:
    static status::Entries status();

    std::function<void(ProcessName)> on_malformed_;
    SpinLock lock_;  // held throughout a delivery, and taken before any lock of a window
    status::Rows<Window*> windows_;  // in the order of their ids
    Window* recent_ = nullptr;
    status::Board board_{entries_of(status::place_of(*this), status())};
};

// A window that serves other ranks for as long as it lives.
class ServedWindow : public Window {
public:
    ServedWindow(Dispatcher& dispatcher, Runner& runner, Setup setup)
        : Window(dispatcher.engine, dispatcher.deferred_lock, runner, std::move(setup)),
          dispatcher_(dispatcher) {
        dispatcher_.add(*this);
    }
    ~ServedWindow() { dispatcher_.remove(*this); }

private:
    Dispatcher& dispatcher_;
};

}  // namespace openib::window
