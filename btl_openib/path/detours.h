// Carries puts and gets as background messages when no adapter that works has a key for their
// memory. Both ends copy, so nothing has to be registered, and neither has to be inside MPI.
#pragma once

#include "btl_openib/path/worker.h"

namespace openib {

class Detours {
public:
    explicit Detours(Worker& worker);
    Detours(const Detours&) = delete;
    Detours& operator=(const Detours&) = delete;

private:
    struct Message;

    // These run in a background call, without the lock.
    void on_message(Peer& peer, ByteView bytes);
    bool serve(Peer& peer, const Message& request, ByteView data);
    bool on_answer(Peer& peer, ByteView data);
    bool ask_for_next(Peer& peer);
    void send(Peer& peer, const Message& message, const void* data, size_t size, bool on_gpu);
    void copy(void* to, const void* from, size_t size, bool on_gpu) const;

    Worker& worker_;
};

}  // namespace openib
