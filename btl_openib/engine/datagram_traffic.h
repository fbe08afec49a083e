// All that comes and goes as datagrams: handshakes, pings, and the messages of peers without a
// link. Used under the data lock, except where noted.
#pragma once

#include <array>
#include <deque>
#include <memory>

#include "btl_openib/engine/inbound.h"

namespace openib {

struct Worker;

class DatagramTraffic {
public:
    explicit DatagramTraffic(Worker& worker);

    // Blocks, so it is called without the lock. Notes the queue pair's number on `fresh`, if the
    // port can have one.
    void open_port(Port& fresh);
    DatagramPort* port(uint8_t index) const { return ports_[index].get(); }
    void shut_down();
    // Nothing waits for a slot of a port.
    bool flushed() const;

    // Whether messages to the peer can go as datagrams.
    bool reaches(Peer& peer);
    void post(Peer& peer);
    // Acknowledges, retransmits, and looks for another path. Gives the time for the next call.
    Time serve(Peer& peer, Time now);
    // After the peer's sender has taken or left a link, or its state has changed.
    void on_route_changed(Peer& peer);
    // Lets peers go on that found their port full.
    void serve_waiting();

    void send_handshake(const Path& path, ByteView bytes);
    // The peer must have its card. An answer marks the path as alive, and has the peer served.
    void ping(const Peer& peer, const Path& path);
    void ping_all(const Peer& peer);
    // False if the port is full.
    bool say_goodbye(Peer& peer);

    std::optional<Inbound::Arrival> on_completion(const ibv_wc& completion, bool direct);

private:
    Destination* destination_of(Path path, uint8_t remote_mtu);
    DatagramAddress sender_of(const DatagramHeader& header, const DatagramPort& port, uint32_t qpn,
                              std::optional<Gid> local_gid);
    void aim(Peer& peer, DatagramAddress address);
    std::optional<Inbound::Arrival> on_datagram(DatagramPort& port,
                                                const DatagramPort::Received& received,
                                                bool direct);
    void on_pong(const DatagramHeader& header, DatagramAddress from, bool is_closing);
    void on_notice(Peer& peer, const FragmentHeader& header);
    void consider_promotion(Peer& peer);

    Worker& worker_;
    DatagramContext context_;
    const uint8_t mtu_;  // 0: we take no messages as datagrams
    std::array<std::unique_ptr<DatagramPort>, kMaxPorts> ports_;
    std::deque<Peer*> waiting_;  // for a slot of their port
};

}  // namespace openib
