#include "btl_openib/api/status_tables.h"

#include "btl_openib/api/engine.h"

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
    const auto peer = kRow<Peer> / &Peer::channel_;
    const auto sender = peer / &Channel::sender_;
    const auto receiver = peer / &Channel::receiver_;
    const auto card = peer / &Channel::contact_ / &Contact::host_ / &RemoteHost::card;
    const auto links = *each(peer / &Channel::links_);
    const auto unplanned =
        peer / &Channel::transfers_ / &TransferQueue::unplanned_ / &Queue<Transfer>::head_;
    return {
        number("job", kRow<Peer> / &Peer::name / &ProcessName::job),
        number("rank", kRow<Peer> / &Peer::name / &ProcessName::rank),
        text("host", card / &Card::host),
        label("phase", peer / &Channel::gate_, {"open", "leaving", "closing", "gone"}),
        number("lost", peer / &Channel::lost_).notable(),
        number("on_datagrams", peer / &Channel::on_datagrams_),
        count("ring_out", *(sender / &Sender::mirror_)),
        count("ring_in", *(receiver / &Receiver::ring_begin_)),
        counted_from("sent", sender / &Sender::next_, kFirstSequence),
        counted_from("received", receiver / &Receiver::next_, kFirstSequence),
        number("unsent", sender / &Sender::backlog_ / &Backlog::count_).notable(),
        difference("unacknowledged", sender / &Sender::next_, sender / &Sender::acknowledged_)
            .notable(),
        count("transfers", each_linked(unplanned, &Transfer::next)).notable(),
        number("paused", sender / &Sender::paused_),
        number("parkings", peer / &Channel::evictions_),
        number("retransmissions", peer / &Channel::datagrams_ / &DatagramStream::retransmissions_),
        count("link_count", links).notable(),
        table("links", links, link_entries()),
        table("ports", each(card / &Card::ports), {text("name", kRow<CardPort> / &CardPort::name)}),
    };
}

status::Entries EngineTables::of(const Engine& engine) {
    const Worker& worker = engine.worker_;
    const auto card = kRow<Port> / &Port::card;
    return {
        number("max_rails", place_of(engine.process_.config.max_rails)),
        table("ports", each(place_of(engine.process_.fabric.ports)),
              {text("name", card / &CardPort::name), number("active", kRow<Port> / &Port::active),
               label("link_layer", card / &CardPort::link_layer, {"InfiniBand", "RoCE", "iWARP"}),
               number("megabits", card / &CardPort::megabits)}),
        table("peers", each(place_of(worker.channels_.peers_)), peer_entries()),
    };
}

}  // namespace openib
