#include "btl_openib/path/datagram_stream.h"

namespace openib {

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
        ends.receiver.stamp(header);
        if (ack_ != Ack::kGap) ack_ = Ack::kNone;
        ports.send(address(), ends.secret, header, {payload_of(*fragment), fragment->size});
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
    FragmentHeader header = header_for(kind, detail);
    ends.receiver.stamp(header);
    ack_ = Ack::kNone;
    ports.send(address(), ends.secret, header);
}

void DatagramStream::on_header(DatagramPorts& ports, Ends ends, const FragmentHeader& header) {
    Sender& sender = ends.sender;
    const uint32_t before = sender.acknowledged();
    sender.merge_ack(header.ack);
    const uint32_t newly = sender.acknowledged() - before;
    if (header.flags & FragmentHeader::kWantsAck) acknowledge_now();
    if (sender.link()) return;

    const bool pause = header.flags & FragmentHeader::kPause;
    if (sender.paused() != pause) sender.rewind();  // it drops what it has no room for
    sender.set_paused(pause);
    if (newly != 0) {
        if (silences_ == 0) ports.timer.note_timely();
        waiting_since_ = kNever;
        // Fragments that a loss has held up say nothing of how much more the path can take.
        if (reached(before, recovering_until_)) {
            window_ = std::min<uint32_t>(window_ + newly, kLargestWindow);
            recovering_until_ = sender.acknowledged();
        }
    }
    silences_ = 0;
    if (header.kind == Kind::kAck && (header.detail & FragmentHeader::kGap) &&
        header.ack == sender.acknowledged() && reached(header.ack, recovering_until_))
        go_back(sender);
}

Receiver::Verdict DatagramStream::on_data(Receiver::Inbox inbox, Ends ends,
                                          const FragmentHeader& header, ByteView payload,
                                          bool direct) {
    Receiver& receiver = ends.receiver;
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
        start_waiting();
        go_back(sender);
        window_ = silences_ > 1 ? 1 : window_;
        if (held) {
            FragmentHeader question{.flags = FragmentHeader::kWantsAck,
                                    .detail = closing ? FragmentHeader::kClosing : 0};
            ends.receiver.stamp(question);
            ports.send(address(), ends.secret, question);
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
