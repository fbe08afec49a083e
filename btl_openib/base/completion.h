#pragma once

namespace openib {

// The end of an operation. The caller owns it and keeps it alive until `run` is called, which
// happens once, from Engine::progress, with no lock held.
struct Completion {
    void (*run)(Completion&) = nullptr;
    Completion* next = nullptr;
    bool failed = false;  // the peer is lost
    // It may also run on the background thread, and never beside another background call.
    bool background = false;
};

}  // namespace openib
