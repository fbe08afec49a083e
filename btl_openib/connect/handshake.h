// The messages that set up and end a queue pair, whatever carries them. See docs/wire.md.
#pragma once

#include <cstddef>
#include <optional>

#include "btl_openib/base/host.h"
#include "btl_openib/fabric/paths.h"
#include "btl_openib/verbs/ece.h"

namespace openib {

struct Handshake {
    enum class Step : uint8_t {
        kRequest = 1,
        kReply,
        kBusy,       // the request is queued
        kNoRoom,     // for an optional request
        kLimit,      // the host refuses a queue pair
        kReset,      // our end of this link, or of this handshake, has gone
        kGoodbye,    // and so has our engine
        kRollCall,   // through the name service: does the process run?
        kPresent,    // from ourselves, it is the echo of a call to the process in `link_id`
        kHeartbeat,  // from another job: answer, and say goodbye in the end
        kAlive,      // `link_id` is 1 if the sender's job outlives its ranks
        kDetach,     // the sender needs no goodbye, or has had it
    };
    static constexpr uint32_t kMagic = 0x6862696f;  // "oibh"

    uint32_t magic = kMagic;
    uint16_t version = kWireVersion;
    Step step = Step::kRequest;
    AddressKind kind = AddressKind::kInfiniBand;
    ProcessName from;
    ProcessName to;
    uint64_t secret = 0;        // from the card of `to`
    uint64_t reply_secret = 0;  // from the card of `from`
    uint64_t link_id = 0;       // random; names this connection at both ends
    uint8_t from_port = 0;
    uint8_t to_port = 0;
    uint8_t mtu = 0;
    uint8_t reads_in_flight = 0;
    uint16_t pkey = 0;
    uint8_t global = 0;
    uint8_t optional = 0;  // 1: not worth evicting a busy link for

    // librdmacm exchanges the rest itself, and has no room for it.
    Gid from_gid{};
    Gid to_gid{};
    uint32_t qpn = 0;
    uint32_t psn = 0;  // in a goodbye, the number of the first message that has not arrived
    uint32_t datagram_qpn = 0;
    uint16_t lid = 0;
    uint16_t unused_too = 0;
    Ece ece{};  // in a request, all that the sender has; in a reply, what both have
};

inline constexpr size_t kShortHandshakeSize = 56;
static_assert(offsetof(Handshake, from_gid) == kShortHandshakeSize && sizeof(Handshake) == 112);

// For a message that needs no address.
inline Path name_service_path() {
    return {.mtu = IBV_MTU_256, .carrier = CarrierKind::kNameService};
}

// Reads the first `size` bytes of a handshake. Nothing if it is malformed or of another version.
std::optional<Handshake> decode_handshake(ByteView bytes, size_t size = sizeof(Handshake));

}  // namespace openib
