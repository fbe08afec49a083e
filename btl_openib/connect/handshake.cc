#include "btl_openib/connect/handshake.h"

#include <infiniband/verbs.h>

#include <cstring>

namespace openib {

std::optional<Handshake> decode_handshake(ByteView bytes, size_t size) {
    constexpr uint32_t kLargest24Bits = 0xffffff;
    if (bytes.size() < size) return std::nullopt;
    Handshake message;
    std::memcpy(static_cast<void*>(&message), bytes.data(), size);
    const bool valid =
        message.magic == Handshake::kMagic && message.version == kWireVersion &&
        message.step >= Handshake::Step::kRequest && message.step <= Handshake::Step::kDetach &&
        message.kind <= AddressKind::kIwarp && message.from_port < kMaxPorts &&
        message.to_port < kMaxPorts && message.mtu >= IBV_MTU_256 && message.mtu <= IBV_MTU_4096 &&
        message.reads_in_flight != 0 && (message.qpn | message.datagram_qpn) <= kLargest24Bits &&
        (message.psn <= kLargest24Bits || message.step == Handshake::Step::kGoodbye);
    if (!valid) return std::nullopt;
    return message;
}

}  // namespace openib
