// A worker's UD queue pairs, one for each port, and the header that addresses a datagram. Used
// under the data lock, except where noted.
#pragma once

#include "btl_openib/link/datagram_port.h"
#include "btl_openib/path/retransmit_timer.h"
#include "btl_openib/path/wire.h"

namespace openib {

// Where a process's datagrams go.
struct DatagramAddress {
    Destination* destination = nullptr;
    uint32_t qpn = 0;
};

class DatagramPorts {
public:
    DatagramPorts(Domain& domain, ProcessName self, uint64_t secret)
        : timer(domain.timeouts, secret), domain_(domain), self_(self), secret_(secret) {}

    // Blocks, so it is called without the lock. Notes the queue pair's number on `fresh`, if the
    // port can have one.
    void open(Port& fresh, Adapter& adapter);
    DatagramPort* at(uint8_t index) const { return ports_[index].get(); }
    void shut_down();
    // Nothing waits for a slot of a port.
    bool flushed() const;

    ProcessName self() const { return self_; }
    uint64_t secret() const { return secret_; }
    Counters& counters() const { return domain_.counters; }
    // The largest datagram that we take, as an ibv_mtu; 0 if we take no messages this way.
    uint8_t mtu() const { return domain_.process.card.datagram_mtu; }

    // Null if the local port has no datagrams.
    Destination* destination_of(Path path, uint8_t remote_mtu) const;
    // Adds the datagram header to a fragment. `secret` is the receiver's, and `handle` is ours for
    // it.
    void send(DatagramAddress to, uint64_t secret, uint32_t handle, const FragmentHeader& header,
              ByteView payload = {}) const;

    // Whether one more peer may answer without waking us. Few may, as their answers lie in our
    // receives until the progress thread's next round.
    bool takes_quiet_answer() const { return domain_.work.size() <= most_quiet_answers_; }

    RetransmitTimer timer;

private:
    Domain& domain_;
    const ProcessName self_;
    const uint64_t secret_;
    const size_t most_quiet_answers_ = domain_.budget.datagram_receives / 8;
    std::array<std::unique_ptr<DatagramPort>, kMaxPorts> ports_;
};

}  // namespace openib
