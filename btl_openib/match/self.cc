#include "btl_openib/match/self.h"

#include <array>

namespace openib::match {

void copy_within_process(Send& send, Receive& receive, const Packer& packer) {
    const Data& from = send.data;
    const Data& to = receive.data;
    receive.fit(from.size);
    if (to.size == 0) return;
    if (!from.layout || (from.is_on_gpu() && to.is_on_gpu()))
        return receive.store(0, {from.bytes, from.size}, packer);

    const Payload payload{from, send.sent, packer};
    // A packer cannot stop within an element, as a buffer that is too small may need.
    if (!to.layout && to.size == from.size) {
        while (send.sent < to.size) payload.take(to.bytes + send.sent, to.size - send.sent);
        return;
    }
    alignas(64) std::array<std::byte, size_t{16} << 10> piece;
    while (send.sent < to.size) {
        const size_t offset = send.sent;
        const size_t size = payload.take(piece.data(), std::min(piece.size(), from.size - offset));
        receive.store(offset, {piece.data(), size}, packer);
    }
}

}  // namespace openib::match
