// What travels on a link or as a datagram. docs/wire.md is the specification.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "btl_openib/fabric/card.h"
#include "btl_openib/memory/registration.h"
#include "btl_openib/path/ring_slot.h"

namespace openib {

enum class Kind : uint8_t {
    // Numbered, and kept until acknowledged.
    kMessage = 1,
    kSegment,  // part of a message that is larger than a receive buffer
    kBatch,    // several messages that had been waiting
    // Notices: not numbered, and harmless when repeated.
    kAck,
    kGoodbye,
    // On a link only.
    kHello,
    kRingOffer,
    kRingRecall,
    kRingReturn,
    kFence,
    kFenced,
    kAtomicRequest,
    kAtomicReply,
    kEvict,
    kRejectEviction,
    kCreditRecall,
    kCreditSurrender,
    kPort,
    // As a datagram only.
    kPing,
    kPong,
    kInvitation,  // to ask for a link
};

constexpr bool is_numbered(Kind kind) { return kind >= Kind::kMessage && kind <= Kind::kBatch; }

// Starts every send.
struct FragmentHeader {
    static constexpr uint8_t kWantsAck = 1;
    static constexpr uint8_t kStarved = 2;  // the sender has no credit left for data
    // In its place on a datagram: a background message waits, so take this even during a pause.
    static constexpr uint8_t kInsists = kStarved;
    static constexpr uint8_t kPause = 4;  // the sender's mailbox is full

    // In `detail` of a kAck.
    static constexpr uint32_t kClosing = 1;
    static constexpr uint32_t kGap = 2;  // later fragments have come, and this one has not

    // What `detail` holds, by kind.
    uint32_t whole_size() const { return detail; }         // kSegment: of the message
    bool is_closing() const { return detail & kClosing; }  // kAck, kPong
    bool reports_gap() const { return detail & kGap; }     // kAck
    bool is_answer() const { return detail != 0; }         // kGoodbye as a datagram
    bool is_urgent() const { return detail != 0; }         // kEvict
    bool was_unaffordable() const { return detail != 0; }  // kRingReturn
    uint32_t credits() const { return detail; }            // kCreditSurrender
    uint32_t port_index() const { return detail; }         // kPort

    uint32_t sequence = 0;
    uint32_t ack = 0;  // all before this number has arrived
    // Credits granted on this link so far. In a datagram, 1 says that the sender keeps polling
    // until it is acknowledged, so the answer need not wake it.
    uint16_t granted = 0;
    Kind kind : 5 = Kind::kAck;
    uint8_t flags : 3 = 0;
    uint8_t tag = 0;
    uint32_t detail = 0;
};
static_assert(sizeof(FragmentHeader) == 16);

inline FragmentHeader header_for(Kind kind, uint32_t detail = 0) {
    FragmentHeader header;
    header.kind = kind;
    header.detail = detail;
    return header;
}

// Precedes the fragment header in a datagram. It says all that an answer needs.
struct DatagramHeader {
    uint64_t secret;        // from the receiver's card
    uint64_t reply_secret;  // from the sender's
    ProcessName from;
    Gid from_gid;
    uint16_t lid;
    uint16_t version;
    uint8_t from_port;
    AddressKind kind;
    uint8_t global;
    uint8_t mtu;      // the largest datagram for both ends
    uint32_t handle;  // by which the sender finds the receiver's channel; see DatagramKey
    uint32_t unused = 0;
};
static_assert(sizeof(DatagramHeader) == 56);

// Once each end has the other's handle, a short message has no DatagramHeader, and ends with this.
// It is the receiver's secret, changed by its handle and by 40 bits of the sender's secret.
using DatagramKey = uint64_t;
inline constexpr uint32_t kNoHandle = 0xffffff;

constexpr DatagramKey datagram_key(uint64_t receivers_secret, uint32_t handle,
                                   uint64_t senders_secret) {
    return receivers_secret ^ (handle | senders_secret << 24);
}
constexpr uint32_t handle_in(DatagramKey key, uint64_t receivers_secret) {
    return (key ^ receivers_secret) & kNoHandle;
}

// Precedes each message of a batch, at a multiple of 8.
struct BatchEntry {
    uint32_t size;
    uint32_t tag;
};

constexpr size_t batched_size(size_t size) {
    return sizeof(BatchEntry) + ((size + 7) & ~size_t{7});
}

struct Hello {
    uint64_t link_id;
    uint64_t probe_address;  // a word that the peer may read
    uint32_t probe_key;
    uint32_t receive_payload;
    uint32_t max_transfer;
    uint32_t megabits;
    uint32_t device;
    uint16_t may_lack_receives;  // 1 if its credits exceed its shared receives
    uint16_t queue_pairs;        // that it takes to fill its port
};

struct RingOffer {
    uint64_t address;
    uint64_t seed;
    uint64_t slots;
    uint64_t ordered_link;  // if not 0, messages have stamps, and only this link may write them
    KeyPerDevice keys;
};

// kFence and kFenced name a link by its id, and kRingRecall and kRingReturn a ring by its seed.
struct Subject {
    uint64_t id;
};

enum class AtomicOp : uint32_t { kFetchAdd = 1, kCompareSwap };

struct AtomicRequest {
    uint32_t number;
    AtomicOp op;
    uint64_t token;
    uint64_t address;
    uint64_t operand;
    uint64_t compare;
};

struct AtomicReply {
    uint32_t number;
    uint32_t refused;
    uint64_t result;
};

// Fragments that may be unacknowledged at once; also the most slots that a ring can have.
inline constexpr uint32_t kWindow = 256;

}  // namespace openib
