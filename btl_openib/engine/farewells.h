// The goodbyes that no link or datagram stream carries: to processes that send us heartbeats, and
// to peers that may still have something for us. Both would take our end for a death. Each is a
// handshake message, repeated until it is answered. Used under the data lock.
#pragma once

#include <unordered_map>

#include "btl_openib/engine/peer.h"

namespace openib {

struct Worker;

class Farewells {
public:
    explicit Farewells(Worker& worker) : worker_(worker) {}

    void owe(ProcessName process, uint64_t secret, const Path& path);
    void forget(ProcessName process, uint64_t secret);
    bool owes(ProcessName process) const { return owed_.contains(process.key()); }
    bool empty() const { return owed_.empty(); }

    // Does nothing until the worker is closing. Gives the time for the next call.
    Time serve(Time now);

private:
    struct Farewell {
        uint64_t secret = 0;
        Path path;
        BackOff sending;
    };

    // False once it is over.
    bool advance(ProcessName process, Farewell& farewell, Time now);

    Worker& worker_;
    std::unordered_map<uint64_t, Farewell> owed_;  // by the process's key
};

}  // namespace openib
