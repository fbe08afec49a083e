#include "btl_openib/engine/status_tables.h"

#include "btl_openib/engine/engine.h"

namespace openib {

using status::kRow;
using status::place_of;

status::Entries EngineTables::link_entries() {
    const auto path = kRow<Link> / &Link::terms_ / &LinkTerms::path;
    return {
        label("state", kRow<Link> / &Link::state_,
              {"greeting", "ready", "parking", "failed", "flushing", "destroying", "fencing"}),
        number("port", path / &Path::local_port),
        number("remote_port", path / &Path::remote_port),
        difference("requests_in_flight", kRow<Link> / &Link::posted_,
                   kRow<Link> / &Link::confirmed_),
    };
}

status::Entries EngineTables::peer_entries() {
    const auto peer = kRow<Peer>;
    const auto sender = peer / &Peer::sender;
    const auto receiver = peer / &Peer::receiver;
    const auto card = peer / &Peer::contact / &Contact::host_ / &RemoteHost::card;
    const auto links = *each(peer / &Peer::links);
    const auto unplanned =
        peer / &Peer::transfers / &TransferQueue::unplanned_ / &Queue<Transfer>::head_;
    return {
        number("job", peer / &Peer::name / &ProcessName::job),
        number("rank", peer / &Peer::name / &ProcessName::rank),
        text("host", card / &Card::host),
        label("phase", peer / &Peer::state, {"open", "leaving", "closing", "gone"}),
        number("lost", peer / &Peer::lost).notable(),
        number("on_datagrams", peer / &Peer::counted_on_datagrams),
        count("ring_out", *(sender / &Sender::mirror_)),
        count("ring_in", *(receiver / &Receiver::ring_begin_)),
        counted_from("sent", sender / &Sender::next_, kFirstSequence),
        counted_from("received", receiver / &Receiver::next_, kFirstSequence),
        number("unsent", sender / &Sender::backlog_ / &Backlog::count_).notable(),
        difference("unacknowledged", sender / &Sender::next_, sender / &Sender::acknowledged_)
            .notable(),
        count("transfers", each_linked(unplanned, &Transfer::next)).notable(),
        number("paused", sender / &Sender::paused_),
        number("parkings", peer / &Peer::parkings),
        number("retransmissions", peer / &Peer::datagrams / &DatagramStream::retransmissions_),
        count("link_count", links).notable(),
        table("links", links, link_entries()),
        table("ports", each(card / &Card::ports), {text("name", kRow<CardPort> / &CardPort::name)}),
    };
}

status::Entries EngineTables::of(const Engine& engine) {
    const Worker& worker = engine.worker_;
    const auto card = kRow<Port> / &Port::card;
    return {
        number("max_rails", place_of(worker.config.max_rails)),
        table("ports", each(place_of(worker.ports)),
              {text("name", card / &CardPort::name), number("active", kRow<Port> / &Port::active),
               label("link_layer", card / &CardPort::link_layer, {"InfiniBand", "RoCE", "iWARP"}),
               number("megabits", card / &CardPort::megabits)}),
        table("peers", each(place_of(worker.peers.peers_)), peer_entries()),
    };
}

}  // namespace openib
