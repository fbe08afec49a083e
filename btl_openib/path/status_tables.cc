// What openib_top shows of each peer.
#include "btl_openib/path/worker.h"

namespace openib {

using status::Entries;
using status::kRow;

Entries Backlog::status() { return {number("unsent", kRow<Backlog> / &Backlog::count_).notable()}; }

Entries Sender::status() {
    const auto row = kRow<Sender>;
    return Entries{count("ring_out", *(row / &Sender::mirror_)),
                   counted_from("sent", row / &Sender::next_, kFirstSequence),
                   difference("unacknowledged", row / &Sender::next_, row / &Sender::acknowledged_)
                       .notable(),
                   number("paused", row / &Sender::paused_)} +
           entries_of(row / &Sender::backlog_);
}

Entries Receiver::status() {
    return {count("ring_in", *(kRow<Receiver> / &Receiver::ring_begin_)),
            counted_from("received", kRow<Receiver> / &Receiver::next_, kFirstSequence)};
}

Entries DatagramStream::status() {
    return {number("retransmissions", kRow<DatagramStream> / &DatagramStream::retransmissions_)};
}

Entries TransferQueue::status() {
    return {status::count("transfers", each(kRow<TransferQueue> / &TransferQueue::unplanned_))
                .notable()};
}

Entries Channel::status() {
    const auto row = kRow<Channel>;
    const auto links = *each(row / &Channel::links_);
    return Entries{label("phase", row / &Channel::gate_, {"open", "leaving", "closing", "gone"}),
                   number("lost", row / &Channel::lost_).notable(),
                   number("on_datagrams", row / &Channel::on_datagrams_),
                   number("parkings", row / &Channel::evictions_),
                   count("link_count", links).notable(),
                   table("links", links)} +
           entries_of(row / &Channel::sender_) + entries_of(row / &Channel::receiver_) +
           entries_of(row / &Channel::datagrams_) + entries_of(*(row / &Channel::transfers_)) +
           entries_of(row / &Channel::contact_);
}

Entries ChannelTable::status() {
    const auto channels = *each(kRow<ChannelTable> / &ChannelTable::by_index_);
    return {table("peers", channels.within<Peer>(&Peer::channel_),
                  Entries{number("job", kRow<Peer> / &Peer::name / &ProcessName::job),
                          number("rank", kRow<Peer> / &Peer::name / &ProcessName::rank)} +
                      entries_of(kRow<Peer> / &Peer::channel_))};
}

Entries Worker::status() { return entries_of(kRow<Worker> / &Worker::channels_); }

}  // namespace openib
