#pragma once

#include <cstddef>
#include <cstdint>

namespace openib {

// Changes whenever the card, the handshake or a fragment changes.
inline constexpr uint16_t kWireVersion = 5;

// The number of a stream's first fragment.
// It is close below the wrap, so that every connection of any length goes through it.
inline constexpr uint32_t kFirstSequence = 0xffffffc0;

inline constexpr size_t kMaxDevices = 8;
inline constexpr size_t kMaxPorts = 16;
inline constexpr size_t kMaxAddressesPerPort = 6;
inline constexpr size_t kMaxPkeysPerPort = 16;
inline constexpr size_t kMaxRails = 4;
inline constexpr size_t kMaxQueuePairsPerRail = 8;

// Messages with this tag or a higher one are delivered even while the application is outside MPI.
inline constexpr uint8_t kFirstBackgroundTag = 0xfb;
constexpr bool is_background(uint32_t tag) { return tag >= kFirstBackgroundTag; }
// Nobody waits for a message with this tag, so it is dropped if its peer may have finished.
inline constexpr uint8_t kDispensableTag = 0xf7;
// It asks the peer to drop an earlier message, so it is needless once the peer's engine has gone.
inline constexpr uint8_t kCancelTag = 0xf9;
// Whether a message that crosses its peer's goodbye may be for that process's next session.
constexpr bool outlasts_goodbye(uint32_t tag) {
    return tag != kDispensableTag && !is_background(tag);
}
// The engine's own.
inline constexpr uint8_t kDetourTag = 0xfe;

// One link for a handshake of our own, and one that peers can always ask for.
inline constexpr uint32_t kFewestLinks = 2;

// Bounds of the payload that one receive buffer holds.
inline constexpr uint32_t kMinReceivePayload = 512;
inline constexpr uint32_t kMaxReceivePayload = 1U << 20;
// The largest message of the channel; anything larger goes by RDMA or in pieces.
inline constexpr size_t kMaxMessageSize = size_t{16} << 20;

}  // namespace openib
