// What a context keeps in the shared segment, so that its peers can act as its adapter.
// Fields called `handle` are pointers that mean something only in the owner's process.
//
// Locks are taken in this order: a context's private mutex, the fabric's lock, one node's
// `inbound`, and then the short ones (atomics, a completion queue, a mailbox).
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>

#include "contrib/softhca/mailbox.h"
#include "contrib/softhca/port.h"

namespace softhca {

using AsyncMailbox = Mailbox<ibv_async_event, 8192>;
using CompletionMailbox = Mailbox<ibv_cq*, 8192>;

// A queue slot is free again only once the completion that covers it has been polled.
using RetiredCount = std::atomic<uint32_t>;

struct Completion {
    ibv_wc wc;
    Link<RetiredCount> retired;
    uint32_t slots;
};

enum class Armed : uint8_t { kNo, kSolicited, kAll };

struct SharedCq {
    SharedLock lock;  // among producers
    Link<Completion> entries;
    uint32_t mask = 0;
    uint32_t capacity = 0;
    Armed armed = Armed::kNo;
    Link<CompletionMailbox> channel;
    ibv_cq* handle = nullptr;
    alignas(64) std::atomic<uint32_t> tail = 0;
    std::atomic<bool> overrun = false;
    alignas(64) std::atomic<uint32_t> head = 0;
};

// Followed in its ring by the scatter entries.
struct Receive {
    uint64_t id;
    uint64_t entry_count;
    ibv_sge* entries() { return reinterpret_cast<ibv_sge*>(this + 1); }
};

// The owner adds at the tail with no shared lock. The head moves under `inbound`.
struct ReceiveQueue {
    Link<char> ring;
    uint32_t mask = 0;
    uint32_t capacity = 0;
    uint32_t max_entries = 0;
    uint32_t domain = 0;
    uint32_t limit = 0;
    ibv_srq* handle = nullptr;  // null in a queue pair's own queue
    uint32_t head = 0;
    std::atomic<uint32_t> tail = 0;
    RetiredCount retired = 0;

    // Set only by the ConnectX model, which copies receives here from its provider's queue.
    // The addresses are in the owner's process.
    uint64_t doorbell_record = 0;
    std::atomic<uint16_t> fetched = 0;  // the record's value, as far as it has been copied
    uint64_t small_messages = 0;        // a slot for each receive, chosen by the low bits of its id

    [[nodiscard]] size_t stride() const { return sizeof(Receive) + max_entries * sizeof(ibv_sge); }
    [[nodiscard]] Receive& at(uint32_t position) const {
        return *reinterpret_cast<Receive*>(ring.get() + (position & mask) * stride());
    }
};

inline constexpr uint32_t kSmallMessageSlot = 64;

// Flags that only the ConnectX model finds in its receive completions.
inline constexpr unsigned kWcSolicited = 1U << 30U;
inline constexpr unsigned kWcInSmallSlot = 1U << 29U;
inline constexpr unsigned kWcOverIpv4 = 1U << 28U;
inline constexpr unsigned kWcOverIpv6 = 1U << 27U;

struct SharedQp {
    ibv_qp* handle = nullptr;
    uint32_t number = 0;
    uint32_t domain = 0;
    ibv_qp_type type = IBV_QPT_RC;
    std::atomic<ibv_qp_state> state = IBV_QPS_RESET;
    ibv_qp_attr attr{};  // as last modified
    uint32_t expected_psn = 0;
    uint32_t ece_options = 0;                     // those in effect
    std::atomic<bool> must_listen_first = false;  // the accepting side of iWARP
    uint32_t small_message_bytes = 0;             // sends up to this size go to `small_messages`
    Link<SharedCq> receive_cq;
    Link<ReceiveQueue> receives;
    RetiredCount sends_retired = 0;
};

struct Region {
    uint32_t key;  // the local one; 0 when free
    uint32_t domain;
    uint32_t access;
    uint64_t address;
    uint64_t iova;
    uint64_t length;

    [[nodiscard]] bool is_relaxed() const { return (access & IBV_ACCESS_RELAXED_ORDERING) != 0; }
};

// A key's low half indexes the table. Local and remote keys differ, to catch a mix-up.
inline constexpr uint32_t kMaxRegions = 1U << 16U;
inline constexpr uint32_t kRemoteKeyBit = 1U << 31U;

struct CmOffice;

// The objects of which an adapter has a limited number.
struct Holdings {
    uint32_t qps;
    uint32_t address_handles;
};

// What all the contexts of one host's device share.
struct SharedAdapter {
    uint64_t identity;
    std::atomic<Time> busy_until;  // its firmware
    std::array<std::atomic<Time>, kMaxPorts> port_busy_until;
    // These two change under the fabric's lock.
    std::atomic<uint32_t> contexts;
    Holdings held;
};

// One open context, or one event channel of the connection manager.
struct Node {
    // Held by whoever delivers to this node, and by its owner to change what they may touch.
    // Taking it is therefore a fence against everything in flight.
    SharedLock inbound;
    std::atomic<uint64_t> id = 0;  // 0 when free; never reused
    uint64_t bell = 0;
    Time known_alive_until{};
    pid_t pid = 0;
    uint64_t process = 0;         // unlike the pid, it changes with exec
    Link<SharedAdapter> adapter;  // an event channel has none
    Holdings held{};              // under the fabric's lock
    uint64_t guid = 0;
    bool in_order = false;
    // ibv_query_qp_data_in_order has said yes. Keeping the order of every word is slow, so it is
    // done only from then on.
    std::atomic<bool> has_promised_order = false;
    bool atomics_work = false;
    Link<AsyncMailbox> events;
    Link<Region> regions;
    Link<CmOffice> office;  // only an event channel has one, and it has nothing else
    std::array<Port, kMaxPorts> ports{};

    Port& port(unsigned number) { return ports[number - 1]; }
};

}  // namespace softhca
