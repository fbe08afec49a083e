// What each datagram that arrives means: a handshake, a ping, or a fragment from a peer without a
// link. Nothing in one is trusted.
#pragma once

#include "btl_openib/path/channel_table.h"

namespace openib {

class DatagramTraffic {
public:
    // A whole message that is left where it lies, for the caller to deliver.
    struct Message {
        Channel* channel;
        uint8_t tag;
        ByteView bytes;
    };

    DatagramTraffic(ChannelSet& set, ChannelTable& channels)
        : set_(set), ports_(set.datagrams), channels_(channels) {}

    // Gives a message only with `direct`.
    std::optional<Message> on_datagram(DatagramPort& port, const DatagramPort::Received& received,
                                       bool direct);
    // Lets channels go on that found their port full.
    void serve_waiting();

private:
    DatagramAddress sender_of(const DatagramHeader& header, const DatagramPort& port, uint32_t qpn,
                              std::optional<Gid> local_gid) const;
    void on_pong(const DatagramHeader& header, DatagramAddress from, bool is_closing);
    Channel* channel_of(const DatagramHeader& header, const DatagramPort& port, uint32_t qpn);
    std::optional<Message> on_fragment(Channel& channel, const FragmentHeader& header,
                                       ByteView payload, bool direct);

    ChannelSet& set_;
    DatagramPorts& ports_;
    ChannelTable& channels_;
};

}  // namespace openib
