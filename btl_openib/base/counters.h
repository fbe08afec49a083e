// What the engine counts. Each is also an MPI_T performance variable.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "btl_openib/base/limits.h"

namespace openib {

struct Counters {
    uint64_t ring_messages = 0;
    uint64_t ring_bytes = 0;
    uint64_t send_messages = 0;
    uint64_t send_bytes = 0;
    uint64_t coalesced_messages = 0;
    uint64_t put_messages = 0;
    uint64_t put_bytes = 0;
    uint64_t get_messages = 0;
    uint64_t get_bytes = 0;
    uint64_t atomics = 0;
    uint64_t software_atomics = 0;
    uint64_t gpu_staged_bytes = 0;
    uint64_t gpu_registrations = 0;
    uint64_t cache_hits = 0;
    uint64_t cache_misses = 0;
    uint64_t cache_evictions = 0;
    uint64_t registration_failures = 0;
    uint64_t pinned_bytes = 0;
    uint64_t connections = 0;
    uint64_t reconnections = 0;
    uint64_t failovers = 0;
    uint64_t replayed_messages = 0;
    uint64_t reissued_transfers = 0;
    uint64_t credit_stalls = 0;
    uint64_t rail0_bytes = 0;
    uint64_t rail1_bytes = 0;
    uint64_t rail2_bytes = 0;
    uint64_t rail3_bytes = 0;
    uint64_t datagram_messages = 0;
    uint64_t datagram_bytes = 0;
    uint64_t retransmissions = 0;
    uint64_t parkings = 0;
    uint64_t peers = 0;
    uint64_t datagram_peers = 0;
    uint64_t linked_peers = 0;
    uint64_t rings = 0;
    uint64_t link_cap = 0;
    uint64_t queue_bytes = 0;
    uint64_t budget_overdrafts = 0;

    // A rail is counted by its local port; ports past the fourth share the last counter.
    uint64_t& rail_bytes(unsigned port) {
        static_assert(kMaxRails == 4);
        return port == 0   ? rail0_bytes
               : port == 1 ? rail1_bytes
               : port == 2 ? rail2_bytes
                           : rail3_bytes;
    }
};

// For the counters that change outside the data lock.
inline void add_atomically(uint64_t& counter, int64_t amount) {
    std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
}

struct CounterField {
    const char* name;
    uint64_t Counters::*member;
    const char* description;
    bool is_level = false;  // goes down as well as up
};

inline constexpr std::array kCounterFields = {
    CounterField{"ring_messages", &Counters::ring_messages, "Messages sent through RDMA rings"},
    CounterField{"ring_bytes", &Counters::ring_bytes, "Bytes sent through RDMA rings"},
    CounterField{"send_messages", &Counters::send_messages, "Fragments sent with verbs sends"},
    CounterField{"send_bytes", &Counters::send_bytes, "Bytes sent with verbs sends"},
    CounterField{"coalesced_messages", &Counters::coalesced_messages,
                 "Waiting messages that shared a send"},
    CounterField{"put_messages", &Counters::put_messages, "Puts"},
    CounterField{"put_bytes", &Counters::put_bytes, "Bytes put"},
    CounterField{"get_messages", &Counters::get_messages, "Gets"},
    CounterField{"get_bytes", &Counters::get_bytes, "Bytes got"},
    CounterField{"atomics", &Counters::atomics, "Atomics issued to an adapter"},
    CounterField{"software_atomics", &Counters::software_atomics,
                 "Atomics left to the target process"},
    CounterField{"gpu_staged_bytes", &Counters::gpu_staged_bytes,
                 "Bytes of transfers that passed between a GPU and the staging buffers"},
    CounterField{"gpu_registrations", &Counters::gpu_registrations,
                 "Registrations of GPU memory with the adapters"},
    CounterField{"cache_hits", &Counters::cache_hits, "Registrations found in the cache"},
    CounterField{"cache_misses", &Counters::cache_misses, "Registrations not found in the cache"},
    CounterField{"cache_evictions", &Counters::cache_evictions,
                 "Registrations dropped to make room"},
    CounterField{"registration_failures", &Counters::registration_failures,
                 "Buffers that could not be registered"},
    CounterField{"pinned_bytes", &Counters::pinned_bytes, "Bytes registered now, once per adapter",
                 true},
    CounterField{"connections", &Counters::connections, "Connected queue pairs now", true},
    CounterField{"reconnections", &Counters::reconnections,
                 "Connections made in place of failed ones"},
    CounterField{"failovers", &Counters::failovers, "Failed connections recovered from"},
    CounterField{"replayed_messages", &Counters::replayed_messages,
                 "Fragments sent again after a failure"},
    CounterField{"reissued_transfers", &Counters::reissued_transfers,
                 "Pieces of puts and gets issued again after a failure"},
    CounterField{"credit_stalls", &Counters::credit_stalls,
                 "Times that a connected sender had to wait"},
    CounterField{"rail0_bytes", &Counters::rail0_bytes,
                 "Bytes of sends, puts and gets on the first port"},
    CounterField{"rail1_bytes", &Counters::rail1_bytes,
                 "Bytes of sends, puts and gets on the second port"},
    CounterField{"rail2_bytes", &Counters::rail2_bytes,
                 "Bytes of sends, puts and gets on the third port"},
    CounterField{"rail3_bytes", &Counters::rail3_bytes,
                 "Bytes of sends, puts and gets on further ports"},
    CounterField{"datagram_messages", &Counters::datagram_messages, "Fragments sent as datagrams"},
    CounterField{"datagram_bytes", &Counters::datagram_bytes, "Bytes sent as datagrams"},
    CounterField{"retransmissions", &Counters::retransmissions,
                 "Datagrams sent again for want of an acknowledgement"},
    CounterField{"parkings", &Counters::parkings, "Links closed to make room, or as idle"},
    CounterField{"peers", &Counters::peers, "Other processes known now", true},
    CounterField{"datagram_peers", &Counters::datagram_peers, "Peers on datagrams now", true},
    CounterField{"linked_peers", &Counters::linked_peers, "Peers with a link now", true},
    CounterField{"rings", &Counters::rings, "Peers with a ring in this process now", true},
    CounterField{"link_cap", &Counters::link_cap, "Most links that this process may have now",
                 true},
    CounterField{"queue_bytes", &Counters::queue_bytes,
                 "Bytes that an adapter would pin for the queues that exist now, estimated", true},
    CounterField{"budget_overdrafts", &Counters::budget_overdrafts,
                 "Times that a sender was let beyond the budget of unexpected messages"},
};
static_assert(kCounterFields.size() * sizeof(uint64_t) == sizeof(Counters));

}  // namespace openib
