#include "btl_openib/path/datagram_stream.h"

namespace openib {

void DatagramStream::send(DatagramPorts& ports, Ends ends, FragmentHeader header,
                          ByteView payload) {
    ends.receiver.stamp(header);
    header.granted = 0;
    introduced_ = true;
    ports.send(address(), ends.secret, ends.handle, header, payload);
}

// Beyond half of the window, a fragment may have to ask for an acknowledgement.
void DatagramStream::open_short_way(Sender& sender) const {
    if (introduced_ && peers_handle_ != kNoHandle && silences_ == 0 && !destination_->port.full())
        sender.open_short_way(destination_->path.local_port, window_ / 2, ShortSlots::kPayload);
}

bool DatagramStream::send_data(DatagramPorts& ports, Ends ends) {
    Sender& sender = ends.sender;
    sender.release_acknowledged();
    if (sender.held()) return true;
    const size_t room = room_in(destination_->path.mtu);
    while (sender.in_flight() < window_) {
        if (destination_->port.full()) return !sender.blocked();
        const Buffer* fragment = sender.next_fragment(room);
        if (!fragment) break;
        FragmentHeader header = header_of(*fragment);
        sender.note_sent();
        // Twice in each window, so that a long message never waits for a delayed acknowledgement.
        const bool again = !reached(header.sequence, sent_until_);
        const bool asks =
            again || sender.in_flight() == window_ || sender.in_flight() == window_ / 2U + 1;
        header.flags = asks ? FragmentHeader::kWantsAck : 0;
        if (sender.paused()) header.flags |= FragmentHeader::kInsists;
        if (ack_ != Ack::kGap) ack_ = Ack::kNone;
        send(ports, ends, header, {payload_of(*fragment), fragment->size});
        ports.counters().rail_bytes(destination_->path.local_port) += fragment->size;
        if (again) {
            ++ports.counters().retransmissions;
            ++retransmissions_;
        } else {
            sent_until_ = header.sequence + 1;
        }
    }
    return true;
}

void DatagramStream::send_ack(DatagramPorts& ports, Ends ends, bool overdue) {
    if (ack_ == Ack::kNone || (ack_ == Ack::kLater && !overdue)) return;
    send_notice(ports, ends, Kind::kAck, ack_ == Ack::kGap ? FragmentHeader::kGap : 0);
}

void DatagramStream::send_notice(DatagramPorts& ports, Ends ends, Kind kind, uint32_t detail) {
    ack_ = Ack::kNone;
    send(ports, ends, header_for(kind, detail));
}

void DatagramStream::on_header(DatagramPorts& ports, Ends ends, const FragmentHeader& header) {
    Sender& sender = ends.sender;
    if (header.flags & FragmentHeader::kWantsAck) acknowledge_now();
    if (sender.link()) return sender.merge_ack(header.ack);

    on_acknowledgement(ports, sender, header.ack);
    const bool pause = header.flags & FragmentHeader::kPause;
    if (sender.paused() != pause) sender.rewind();  // it drops what it has no room for
    sender.set_paused(pause);
    if (header.kind == Kind::kAck && header.reports_gap() && header.ack == sender.acknowledged() &&
        reached(header.ack, recovering_until_))
        go_back(sender);
}

Receiver::Verdict DatagramStream::on_data(Receiver::Inbox inbox, Ends ends,
                                          const FragmentHeader& header, ByteView payload,
                                          bool direct) {
    Receiver& receiver = ends.receiver;
    peer_polls_ = header.granted != 0;
    const bool early = receiver.is_early(header.sequence);
    ack_ = std::max(ack_, early                                 ? Ack::kGap
                          : receiver.is_repeat(header.sequence) ? Ack::kNow
                                                                : Ack::kLater);
    if (early && (header.sequence - receiver.next() > kWindow || !inbox.mailbox.takes_early()))
        return Receiver::Verdict::kAbsorbed;
    if (receiver.pausing && !is_background(header.tag) &&
        !(header.flags & FragmentHeader::kInsists)) {
        ack_ = Ack::kNow;
        return Receiver::Verdict::kAbsorbed;
    }
    return receiver.accept(inbox, header, payload, direct);
}

Time DatagramStream::on_timer(DatagramPorts& ports, Ends ends, Time now, bool closing) {
    Sender& sender = ends.sender;
    if (sender.link() || sender.idle()) {
        polls_ = false;
        silences_ = 0;
        sent_until_ = recovering_until_ = sender.next();
        return waiting_since_ = kNever;
    }
    const bool held = sender.held();
    // A wait for a slot of our own port is not the peer's.
    if (sender.in_flight() == 0 && !held) return waiting_since_ = kNever;
    const auto start_waiting = [&] {
        waiting_since_ = now;
        jitter_ = ports.timer.draw_jitter();
    };
    if (waiting_since_ == kNever) start_waiting();
    // A paused sender only checks that it has not missed the end of the pause.
    const auto timeout = [&] { return ports.timer.timeout(silences_ + (held ? 4 : 0), jitter_); };
    if (now - waiting_since_ >= timeout()) {
        if (silences_ == 0 && !held) ports.timer.note_late(now);
        silences_ += silences_ < UINT8_MAX;
        polls_ = false;
        start_waiting();
        go_back(sender);
        window_ = silences_ > 1 ? 1 : window_;
        if (held) {
            const FragmentHeader question{.flags = FragmentHeader::kWantsAck,
                                          .detail = closing ? FragmentHeader::kClosing : 0};
            send(ports, ends, question);
        }
    }
    return waiting_since_ + timeout();
}

void DatagramStream::go_back(Sender& sender) {
    window_ = std::max(window_ / 2, 2);
    recovering_until_ = sender.next();
    sender.rewind();
}

}  // namespace openib
