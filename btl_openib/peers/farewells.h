// The goodbyes that no link or datagram stream carries. Each is a handshake message. Those to
// processes that send us heartbeats, and to peers that may still have something for us, are owed:
// both would take our end for a death.
//
//     owed --- we close ---> repeated --- it is answered, or has been sent six times ---> done
#pragma once

#include "btl_openib/connect/connector.h"
#include "btl_openib/peers/peer_table.h"

namespace openib {

class Farewells {
public:
    Farewells(PeerTable& peers, Connector& connector) : peers_(peers), connector_(connector) {}

    // Once, and now.
    void send(ProcessName process, uint64_t secret, const Path& path, uint64_t link_id);

    void owe(ProcessName process, uint64_t secret, const Path& path);
    void forget(ProcessName process, uint64_t secret);
    bool owes(ProcessName process) const { return owed_.contains(process.key()); }
    bool empty() const { return owed_.empty(); }
    // Does nothing until the engine is closing. Gives the time for the next call.
    Time serve(Time now);

private:
    struct Farewell {
        uint64_t secret = 0;
        Path path;
        BackOff sending;
    };

    // False once it is over.
    bool advance(ProcessName process, Farewell& farewell, Time now);

    PeerTable& peers_;
    Connector& connector_;
    std::unordered_map<uint64_t, Farewell> owed_;  // by the process's key
};

}  // namespace openib
