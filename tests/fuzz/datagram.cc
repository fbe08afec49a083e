// An input is a series of datagrams, each given as its difference from an acceptable one.
#include <fuzzer/FuzzedDataProvider.h>

#include "tests/fuzz/victim.h"

using namespace openib;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    FuzzedDataProvider input(data, size);
    Victim victim(true);
    Victim speaker(true);
    victim.send_to_stranger({8, 600, 8});  // for acknowledgements to act on

    Path path = speaker.path();
    path.remote_datagram_qpn = victim.process.card.ports[0].datagram_qpn;
    const DatagramHeader model{.secret = victim.process.card.secret,
                               .reply_secret = Victim::kStrangersSecret,
                               .from = Victim::kStranger,
                               .from_gid = path.local_gid,
                               .lid = path.remote_lid,
                               .version = kWireVersion,
                               .from_port = 0,
                               .kind = path.kind,
                               .global = 0,
                               .mtu = IBV_MTU_512};
    uint32_t next = kFirstSequence;
    for (unsigned steps = 0; steps < 24 && input.remaining_bytes() != 0; ++steps) {
        FragmentHeader header = header_for(static_cast<Kind>(input.ConsumeIntegralInRange(0, 31)),
                                           input.ConsumeIntegral<uint8_t>());
        header.sequence = input.ConsumeBool() ? next++ : next + input.ConsumeIntegral<int8_t>();
        header.ack = kFirstSequence + input.ConsumeIntegral<int8_t>();
        header.flags = input.ConsumeIntegralInRange<uint8_t>(0, 7);
        Bytes bytes(bytes_of(model).begin(), bytes_of(model).end());
        std::ranges::copy(bytes_of(header), std::back_inserter(bytes));
        for (const char byte : input.ConsumeRandomLengthString(180))
            bytes.push_back(static_cast<std::byte>(byte));
        for (auto changes = input.ConsumeIntegralInRange(0, 2); changes != 0; --changes)
            bytes[input.ConsumeIntegralInRange<size_t>(0, bytes.size() - 1)] ^=
                std::byte{input.ConsumeIntegral<uint8_t>()};
        if (input.ConsumeIntegralInRange(0, 7) == 7)
            bytes.resize(input.ConsumeIntegralInRange<size_t>(1, bytes.size()));

        const uint32_t taken = victim.stranger.received();
        {
            const std::lock_guard hold(speaker.worker.lock());
            speaker.worker.send_handshake(path, bytes);
        }
        speaker.run();
        victim.run();
        const auto heard = read_plain<DatagramHeader>(bytes);
        const bool restarted =
            victim.manager.peers().named(Victim::kStranger).previous_secret() != 0;
        insist(victim.stranger.received() == taken || restarted ||
               (heard && heard->secret == model.secret && heard->version == kWireVersion));
    }
    return 0;
}
