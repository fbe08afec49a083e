// An input is a series of handshakes, each given as its difference from an acceptable request.
#include "tests/fuzz/victim.h"

using namespace openib;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    ByteView rest = std::as_bytes(std::span(data, size));
    decode_handshake(rest);
    decode_handshake(rest, kShortHandshakeSize);

    Victim victim;
    const Channel& peer = victim.stranger;
    Handshake model = victim.request();
    if (size % 2 != 0) {  // we have asked too
        victim.send_to_stranger({8});
        while (!victim.last_posted) victim.run();
        model.link_id = victim.last_posted->link_id;
    }
    while (!rest.empty()) {
        auto bytes = std::bit_cast<std::array<std::byte, sizeof model>>(model);
        const size_t given = std::min(rest.size(), bytes.size());
        for (size_t at = 0; at < given; ++at) bytes[at] ^= rest[at];
        rest = rest.subspan(given);

        const size_t links = peer.links().size();
        victim.hear(bytes);
        const auto heard = std::bit_cast<Handshake>(bytes);
        insist(peer.links().size() <= links ||
               (heard.secret == model.secret && heard.version == kWireVersion &&
                heard.to == model.to));
        victim.run();
        victim.process.control.run_pending();
    }
    return 0;
}
