// Carries one peer's numbered fragments as datagrams while it has no link: go-back-N, with a window
// that grows with each acknowledgement and halves on a loss. Used under the data lock.
#pragma once

#include "btl_openib/path/datagram_ports.h"
#include "btl_openib/path/sender.h"

namespace openib {

class DatagramStream {
public:
    // The two ends of a peer's channel, and the peer's secret and our handle for it.
    struct Ends {
        Sender& sender;
        Receiver& receiver;
        uint64_t secret;
        uint32_t handle;
    };

    static constexpr size_t kHeaders = sizeof(DatagramHeader) + sizeof(FragmentHeader);
    static size_t room_in(uint8_t mtu) { return mtu_bytes(mtu) - kHeaders; }

    bool has_address() const { return destination_ != nullptr; }
    DatagramAddress address() const { return {destination_, qpn_}; }
    void aim_at(DatagramAddress address) {
        destination_ = address.destination;
        qpn_ = address.qpn;
        introduced_ = false;
    }
    void learn_handle(uint32_t handle) { peers_handle_ = std::min(handle, kNoHandle); }

    // Opens the sender's short way, if the stream is sound and the peer can find our channel.
    void open_short_way(Sender& sender) const;
    // For a message that the sender has taken that way. The peer need not be woken for the first
    // answer to a datagram of its own, if it has said so.
    [[gnu::always_inline]] void send_short(DatagramPorts& ports, Ends ends, uint8_t tag,
                                           size_t size) {
        ShortSlots::Slot& slot = ends.sender.number_short(tag, size);
        const DatagramKey key = datagram_key(ends.secret, peers_handle_, ports.secret());
        std::memcpy(slot.payload + size, &key, sizeof key);
        const bool polls = ports.takes_quiet_answer();
        const bool quiet = ack_ == Ack::kLater && peer_polls_ && !is_background(tag);
        slot.header.granted = polls;
        sent_until_ = ends.sender.next();
        polls_ |= polls;
        sent_quietly_ = quiet;
        if (ack_ != Ack::kGap) ack_ = Ack::kNone;
        destination_->port.send_short(
            *destination_, qpn_,
            {reinterpret_cast<std::byte*>(&slot), sizeof slot.header + size + sizeof key}, quiet);
        // Further messages must wait in the backlog, where they cannot be dropped.
        if (destination_->port.full()) [[unlikely]]
            ends.sender.close_fast_path();
    }
    // In place of on_header() and on_data(), for a whole message that is next and has no flags.
    [[gnu::always_inline]] void on_plain_message(DatagramPorts& ports, Sender& sender,
                                                 const FragmentHeader& header) {
        on_acknowledgement(ports, sender, header.ack);
        ack_ = std::max(ack_, Ack::kLater);
        peer_polls_ = header.granted != 0;
    }
    // Makes sure that the peer is woken after our latest message. Call send_ack() next.
    void wake_peer() {
        if (std::exchange(sent_quietly_, false)) acknowledge_now();
    }
    // We have promised the peer to keep polling for its answer.
    bool polls() const { return polls_; }

    // Sends what the window allows, unless the sender has a link. False if the port was full.
    bool send_data(DatagramPorts& ports, Ends ends);
    // Sends an acknowledgement if one is urgent or, with `overdue`, if any is owed.
    void send_ack(DatagramPorts& ports, Ends ends, bool overdue);
    void send_notice(DatagramPorts& ports, Ends ends, Kind kind, uint32_t detail = 0);
    bool owes_ack() const { return ack_ != Ack::kNone; }
    void acknowledge_now() { ack_ = std::max(ack_, Ack::kNow); }

    // For each fragment from the peer: its acknowledgement, and then, if it is numbered, its data.
    void on_header(DatagramPorts& ports, Ends ends, const FragmentHeader& header);
    Receiver::Verdict on_data(Receiver::Inbox inbox, Ends ends, const FragmentHeader& header,
                              ByteView payload, bool direct);

    // Goes back if the timeout has passed. Gives the time for the next call.
    Time on_timer(DatagramPorts& ports, Ends ends, Time now, bool closing);
    // On a new path.
    void start_afresh(Sender& sender) {
        silences_ = 0;
        waiting_since_ = kNever;
        if (!sender.link()) go_back(sender);
    }
    // Timeouts in a row with no word from the peer.
    unsigned silences() const { return silences_; }
    uint32_t retransmissions() const { return retransmissions_; }

    static status::Entries status();

private:
    enum class Ack : uint8_t { kNone, kLater, kNow, kGap };
    static constexpr uint8_t kFirstWindow = 4;
    static constexpr uint8_t kLargestWindow = 64;

    [[gnu::always_inline]] void on_acknowledgement(DatagramPorts& ports, Sender& sender,
                                                   uint32_t ack) {
        const uint32_t before = sender.acknowledged();
        sender.merge_ack(ack);
        if (const uint32_t newly = sender.acknowledged() - before) {
            if (silences_ == 0) ports.timer.note_timely();
            waiting_since_ = kNever;
            // Fragments that a loss has held up say nothing of how much more the path can take.
            if (reached(before, recovering_until_)) {
                window_ = std::min<uint32_t>(window_ + newly, kLargestWindow);
                recovering_until_ = sender.acknowledged();
            }
        }
        silences_ = 0;
    }
    void send(DatagramPorts& ports, Ends ends, FragmentHeader header, ByteView payload = {});
    void go_back(Sender& sender);

    Destination* destination_ = nullptr;
    Time waiting_since_ = kNever;  // for the oldest fragment's acknowledgement
    uint32_t qpn_ = 0;
    uint32_t sent_until_ = kFirstSequence;  // what comes before this is a retransmission
    uint32_t recovering_until_ = kFirstSequence;
    uint32_t retransmissions_ = 0;
    uint32_t peers_handle_ = kNoHandle;
    bool introduced_ = false;  // a datagram with our handle has gone to this address
    bool polls_ = false;
    bool peer_polls_ = false;
    bool sent_quietly_ = false;
    uint8_t window_ = kFirstWindow;
    uint8_t silences_ = 0;
    uint8_t jitter_ = 0;
    Ack ack_ = Ack::kNone;
};

}  // namespace openib
