// The target's side: serves other ranks' requests, and queues those that wait for the lock.
#pragma once

#include <deque>

#include "btl_openib/window/leases.h"
#include "btl_openib/window/messages.h"

namespace openib::window {

// Thread safe.
class Responder {
public:
    // All four outlive it.
    Responder(const Messenger& messenger, Exposure& memory, Leases& leases,
              const Descriptor& descriptor)
        : messenger_(messenger), memory_(memory), leases_(leases), descriptor_(descriptor) {}
    Responder(const Responder&) = delete;
    Responder& operator=(const Responder&) = delete;
    ~Responder();

    // False if the request is malformed.
    bool on_request(Peer& origin, const Header& header, ByteView body);

    // Serves the queued requests whose turn has come.
    void admit_queued();
    // Serves that rank's queued request now, if it and the lock's holders are readers.
    void let_overtake(uint32_t rank);
    // Passes the ticket through the lock in its turn. False if it is not waiting.
    bool take_spare_ticket(uint32_t ticket);

private:
    // An origin sends no request after one with a lock until that is answered, so it has at most
    // one here.
    struct Queued {
        Peer* origin;  // retained; null for a spare ticket
        Header header;
        uint32_t ticket;
        Bytes body;
    };

    bool on_query(Peer& origin, ByteView body);
    bool on_locking_request(Peer& origin, const Header& header, ByteView body,
                            const AccessList& list);
    void admit_under_lock();
    void serve_queued(Queued& request);
    bool try_enter(const Header& header, uint32_t ticket);
    void serve(Peer& origin, uint32_t flags, const AccessList& list);
    uint32_t carry_out(uint32_t flags, const AccessList& list, std::byte* fetched);

    const Messenger& messenger_;
    Exposure& memory_;
    Leases& leases_;
    const Descriptor& descriptor_;

    SpinLock lock_;             // for the rest
    std::deque<Queued> queue_;  // by ticket
    uint32_t holders_ = 0;      // of those that locked by message
    bool held_exclusively_ = false;
};

}  // namespace openib::window
