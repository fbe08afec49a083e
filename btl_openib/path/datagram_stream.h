// Carries one peer's numbered fragments as datagrams while it has no link: go-back-N, with a window
// that grows with each acknowledgement and halves on a loss. Used under the data lock.
#pragma once

#include "btl_openib/path/datagram_ports.h"
#include "btl_openib/path/sender.h"

namespace openib {

class DatagramStream {
public:
    // The two ends of a peer's channel, and the secret that its datagrams need.
    struct Ends {
        Sender& sender;
        Receiver& receiver;
        uint64_t secret;
    };

    static constexpr size_t kHeaders = sizeof(DatagramHeader) + sizeof(FragmentHeader);
    static size_t room_in(uint8_t mtu) { return mtu_bytes(mtu) - kHeaders; }

    bool has_address() const { return destination_ != nullptr; }
    DatagramAddress address() const { return {destination_, qpn_}; }
    void aim_at(DatagramAddress address) {
        destination_ = address.destination;
        qpn_ = address.qpn;
    }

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
    // On a path that has just answered.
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

    void go_back(Sender& sender);

    Destination* destination_ = nullptr;
    Time waiting_since_ = kNever;  // for the oldest fragment's acknowledgement
    uint32_t qpn_ = 0;
    uint32_t sent_until_ = kFirstSequence;  // what comes before this is a retransmission
    uint32_t recovering_until_ = kFirstSequence;
    uint32_t retransmissions_ = 0;
    uint8_t window_ = kFirstWindow;
    uint8_t silences_ = 0;
    uint8_t jitter_ = 0;
    Ack ack_ = Ack::kNone;
};

}  // namespace openib
