// The data plane: one lock, and all that it guards. The engine's parts work on this.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "btl_openib/connect/connector.h"
#include "btl_openib/engine/admission.h"
#include "btl_openib/engine/datagram_traffic.h"
#include "btl_openib/engine/farewells.h"
#include "btl_openib/engine/heartbeats.h"
#include "btl_openib/engine/inbound.h"
#include "btl_openib/engine/link_slots.h"
#include "btl_openib/engine/parking.h"
#include "btl_openib/engine/peer.h"
#include "btl_openib/engine/peer_table.h"
#include "btl_openib/engine/process.h"
#include "btl_openib/engine/rail_watch.h"
#include "btl_openib/engine/rings.h"

namespace openib {

struct Worker {
    // Opens the adapters and carriers, and completes the process's card.
    explicit Worker(Process& process);
    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;

    // These two block, so they are called without the lock.
    // Makes the queues of a port and its adapter, and notes its carriers on `fresh`, which is a
    // copy of the port. Throws.
    void open_port(Port& fresh);
    // Ends the control plane and destroys what is left of the links. The progress thread must have
    // ended.
    void shut_down();

    // Posts whatever can be posted for the peer now.
    void post(Peer& peer);
    // The same, and leaves the rest to the progress thread.
    void pump(Peer& peer);
    // Has the progress thread watch the peer's links for as long as they are in use.
    void watch(Peer& peer) {
        if (peer.watched) [[likely]]
            return;
        peer.watched = true;
        work.add(peer);
    }
    // Solicits behind the messages so far, on their link, unless some have yet to be posted.
    void wake_behind_messages(Peer& peer) const;
    TransferQueue& transfers_of(Peer& peer) {
        if (!peer.transfers) [[unlikely]] {
            peer.transfers = std::make_unique<TransferQueue>(
                transfer_context, peer.links, peer.contact, peer.notices, peer.is_self);
        }
        return *peer.transfers;
    }

    // These two unlock meanwhile. The first grows the send pools or, if they cannot grow, asks for
    // the acknowledgements that free their buffers.
    void relieve_pools();
    // Runs the background messages and completions, unless another call is at it.
    int run_background();
    // So does this. True if the stand-in wants another turn soon.
    bool run_stand_in();

    // Gives the peer up for good. `reason` goes to the user, after the names of both ends.
    void lose(Peer& peer, std::string_view reason);
    // "rank 0 on alpha (mlx5_0:1) and rank 3 on beta (mlx5_1:1)"
    std::string name_both_ends(const Peer& peer, const Path* path) const;
    void trace(std::string_view event, const Peer& peer, const Path* path) const;

    // Hot fields first.
    DataLock lock;
    Mailbox mailbox;
    std::vector<Peer*> polled{nullptr};  // those with a ring here, and then a null
    Counters& counters;
    bool attended = false;  // the application has polled since the progress thread last looked
    bool in_use = false;    // there has been a link or a datagram
    bool closing = false;
    bool in_background_call = false;
    uint32_t deliveries = 0;  // under way with the lock released, apart from those of rings

    Process& process;
    const Config& config;
    const Timeouts& timeouts;
    const std::vector<Port>& ports;
    WorkList work;
    Provisioner provisioner;
    SendPools pools;
    BufferPool receive_pool;
    const Slab probe;
    Buffer* probe_sink = nullptr;
    LinkContext link_context;
    LinkSlots slots;
    Adapters adapters;
    std::vector<Adapter*> open_adapters;
    RemoteHosts hosts;
    ChannelContext channel_context;
    TransferContext transfer_context;
    DatagramTraffic datagrams;
    Rings rings;
    Parking parking;
    RailWatch rail_watch{*this};
    Heartbeats heartbeats{*this};
    Farewells farewells{*this};
    Inbound inbound;
    Admission admission;
    Connector connector;
    PeerTable peers;
    std::function<bool()> stand_in;
    bool standing_in = false;
    std::vector<Peer*> linked;  // those whose `links` is not empty

private:
    struct LossNotice : Completion {
        const Host* host;
        Peer* peer;
        bool hides_lost_messages;  // until it has run
    };

    std::deque<LossNotice> losses_;
};

}  // namespace openib
