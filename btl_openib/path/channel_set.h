// What the channels of one worker have in common, and the lines that they wait in. Used under the
// data lock.
#pragma once

#include <deque>

#include "btl_openib/path/datagram_ports.h"
#include "btl_openib/path/events.h"
#include "btl_openib/path/send_resources.h"

namespace openib {

class Channel;

class ChannelSet {
public:
    ChannelSet(Domain& domain, ProcessName self, uint64_t secret)
        : resources(domain), datagrams(domain, self, secret) {}

    // The next call of progress, or the progress thread, passes it on.
    void report(Event event) {
        events_.push_back(std::move(event));
        resources.mailbox.wants_attention = true;
        resources.domain.work.rouse();
    }
    bool has_events() const { return !events_.empty(); }
    std::vector<Event> take_events() { return std::exchange(events_, {}); }

    // Until there has been a link or a datagram, the application need not poll the adapters.
    bool in_use() const { return in_use_; }
    void note_use() { in_use_ = true; }
    bool closing() const { return closing_; }
    void start_closing() { closing_ = true; }

    SendResources resources;
    DatagramPorts datagrams;
    std::deque<Channel*> waiting_for_port;  // for a slot of their datagram port
    std::vector<Channel*> pausing;          // have paused their peers until the mailbox drains

private:
    bool in_use_ = false;
    bool closing_ = false;
    std::vector<Event> events_;
};

}  // namespace openib
