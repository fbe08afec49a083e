// The target's side: serves other ranks' requests, and queues those that wait for the lock.
#pragma once

#include <deque>
#include <map>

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
    // Serves that rank's queued request now, if it is a reader's and may overtake.
    void let_overtake(uint32_t rank);
    // Passes the ticket through the lock in its turn. False if it is not waiting.
    bool take_spare_ticket(uint32_t ticket);
    // Takes that rank's request for an exclusive lock out of the queue, if it is there and must
    // step aside.
    void park(uint32_t rank, uint64_t periods);
    // Queues it again. False if none is parked.
    bool resume(uint32_t rank);

private:
    // An origin sends no request after one with a lock until that is answered, so it has at most
    // one here.
    struct Queued {
        bool wants(uint32_t mode) const { return origin && (header.word & mode); }

        Peer* origin;  // retained; null for a spare ticket
        Header header;
        uint32_t ticket;
        Bytes body;
        uint64_t periods = 0;  // of kLockPatience that a reader has waited
    };

    bool on_query(Peer& origin, ByteView body);
    bool on_locking_request(Peer& origin, const Header& header, ByteView body,
                            const AccessList& list);
    void admit_under_lock();
    void enqueue(Queued request);
    Queued* queued_by(uint32_t rank, uint32_t mode);
    void overtake(Queued& reader);
    void admit_readers();
    void serve_queued(Queued& request, Hold hold);
    void serve_holder(Peer& origin, const Header& header, const AccessList& list, Hold hold);
    void serve(Peer& origin, uint32_t flags, const AccessList& list);
    uint32_t carry_out(const AccessList& list, std::byte* fetched);

    const Messenger& messenger_;
    Exposure& memory_;
    Leases& leases_;
    const Descriptor& descriptor_;

    SpinLock lock_;                      // for the rest
    std::deque<Queued> queue_;           // by ticket
    std::map<uint32_t, Queued> parked_;  // by rank
    std::map<uint32_t, Hold> holders_;   // those that locked by message
};

}  // namespace openib::window
