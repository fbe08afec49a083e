// The receiver's side of a rendezvous. A first part of the message, which may be all or none of it,
// is read by RDMA or comes with the announcement. It pulls the rest with kClearToSend.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "btl_openib/base/queue.h"
#include "btl_openib/match/background.h"
#include "btl_openib/match/endpoint.h"
#include "btl_openib/match/matching_lock.h"

namespace openib::match {

class RendezvousReceiver;

// One announced message. Only RendezvousReceiver looks inside.
struct RendezvousReceive {
    // A small message that is fetched before its receive is posted, so that its send can end.
    struct Buffered {
        Bytes bytes;
        Receive fetch{};  // into `bytes`
        bool whole = false;
        Receive* matched = nullptr;
    };

    RendezvousReceiver* owner = nullptr;
    std::list<RendezvousReceive>::iterator place;
    RendezvousReceive* next = nullptr;  // among those pulled from the endpoint
    Endpoint* endpoint = nullptr;
    SendId id = 0;
    size_t size = 0;
    Receive* receive = nullptr;  // where the data goes; null until it is matched or buffered
    std::unique_ptr<Buffered> buffered;

    size_t announced = 0;    // the extents so far reach up to here
    std::list<Read> reads;   // one for each extent
    size_t reads_tried = 0;  // counted from the first
    size_t reads_under_way = 0;
    size_t covered = 0;  // all before here has been stored, or is being read
    size_t asked = 0;    // while it is pulled: how far kClearToSend has gone

    bool more_extents = false;
    bool may_read = true;
    bool starting_reads = false;  // a thread is doing that, with the lock released
    bool pulling = false;
    bool owes_fin = true;
    bool abandoned = false;  // its context has been closed, or its send cancelled
};

// Called under the matching lock, which it releases while it starts a read.
class RendezvousReceiver {
public:
    RendezvousReceiver(const Packer& packer, MatchingLock& lock, Finished& finished,
                       BackgroundReceives& background)
        : packer_(packer), lock_(lock), finished_(finished), background_(background) {}

    // `rest` is the first extent, or the head. Null if that is malformed. Keeps the lock. match()
    // or abandon() must follow, at any later time.
    RendezvousReceive* open(Endpoint& from, const ReadyToSend& ready, ByteView rest);
    // With a head it keeps the lock, and the caller must store that before releasing it.
    void match(RendezvousReceive& rendezvous, Receive& receive);
    // Keeps the lock.
    void abandon(RendezvousReceive& rendezvous);

    // Whether that send's data is being fetched, so that it will end as usual.
    bool is_fetching(const Endpoint& from, uint64_t id);

    // Fetches an unmatched message into memory of its own.
    void buffer(RendezvousReceive& rendezvous);

    // Both are false if the message is malformed.
    bool deliver_extent(Endpoint& from, ByteView bytes);
    bool deliver_data(Endpoint& from, ByteView bytes);

    // Whether its next kData is only copied, to the application's own contiguous host memory.
    bool stores_data_plainly(const Endpoint& from) const;

    // Gives how many messages it has looked at.
    size_t add_endpoints_in_use(EndpointSet& in_use) const;

private:
    // The messages being pulled from one endpoint. kData belongs to the first.
    struct Pulls {
        Queue<RendezvousReceive> messages;
        RendezvousReceive* unasked = nullptr;  // the first that has not been asked for to its end
        bool has_window = false;
        size_t outstanding = 0;  // with a window: bytes asked for that have yet to come
    };

    void close(RendezvousReceive& rendezvous);
    bool add_extent(RendezvousReceive& rendezvous, ByteView bytes);
    void begin(RendezvousReceive& rendezvous, Receive& receive);
    void advance(RendezvousReceive& rendezvous);
    void start_read(RendezvousReceive& rendezvous, Read& read);
    static void on_read(Completion& completion);
    void pull(RendezvousReceive& rendezvous);
    void ask(Pulls& pulls);
    size_t allowance(const Pulls& pulls, size_t wanted) const;
    void finish_if_whole(RendezvousReceive& rendezvous);
    void hand_over_buffered(RendezvousReceive& rendezvous);
    void finish(Receive& receive) {
        (lock_.is_taken() ? finished_.locked : finished_.plain).push(&receive);
    }

    const Packer& packer_;
    MatchingLock& lock_;
    Finished& finished_;
    BackgroundReceives& background_;

    std::list<RendezvousReceive> active_;
    std::list<RendezvousReceive> spares_;
    std::list<Read> spare_reads_;
    // By id, which a sender may use again while its data is on the way. Only cancelling needs it,
    // so it is kept from the first is_fetching() on.
    std::optional<std::multiset<std::pair<const Endpoint*, uint64_t>>> fetching_;
    std::map<std::pair<const Endpoint*, uint64_t>, RendezvousReceive*> awaiting_extents_;  // by id
    std::map<const Endpoint*, Pulls> pulls_;
    size_t outstanding_ = 0;  // the sum of theirs
};

}  // namespace openib::match
