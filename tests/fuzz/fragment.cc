// An input is a series of steps by a connected peer: sends, and writes to the ring that it was
// given. They travel over a queue pair, so they meet all that a real peer's would.
#include <fuzzer/FuzzedDataProvider.h>

#include "tests/fuzz/victim.h"

using namespace openib;

namespace {

// Borrows a second engine's link, and speaks on it by itself.
class Speaker {
public:
    explicit Speaker(Victim& victim) {
        Peer& peer = own_.core.peer_named(Victim::kStranger);
        peer.card = victim.core.card;
        own_.core.connector.seek(peer, 1, Clock::now());
        link_ = peer.links.front().get();
        Handshake request = *own_.last_posted;
        std::swap(request.from, request.to);
        victim.hear(bytes_of(request));
        link_->connect(victim.last_posted->qpn, victim.last_posted->psn);
    }

    uint64_t link_id() const { return link_->id; }

    void post(ByteView bytes, ibv_wr_opcode opcode = IBV_WR_SEND, uint64_t address = 0,
              uint32_t key = 0) {
        ibv_sge segment{reinterpret_cast<uintptr_t>(bytes.data()),
                        static_cast<uint32_t>(bytes.size()), 0};
        ibv_send_wr request{};
        request.opcode = opcode;
        request.send_flags = IBV_SEND_INLINE;
        request.sg_list = &segment;
        request.num_sge = 1;
        request.wr.rdma = {address, key};
        link_->post(request, true);
        own_.inbound.absorb();
    }

    void send(const FragmentHeader& header, ByteView body) {
        Bytes bytes(sizeof header + body.size());
        std::memcpy(bytes.data(), &header, sizeof header);
        std::ranges::copy(body, bytes.begin() + sizeof header);
        post(bytes);
    }

private:
    Victim own_;
    Link* link_;
};

constexpr size_t kLongestBody = 200;

ByteView view_of(const std::string& text) { return std::as_bytes(std::span(text)); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    FuzzedDataProvider input(data, size);
    alignas(8) static std::array<std::byte, 1024> memory;
    Transfer get;
    Transfer atomic;
    Victim victim;
    Speaker speaker(victim);
    Peer& peer = victim.core.peer_named(Victim::kStranger);
    const Region* window = victim.core.cache.acquire(memory.data(), 8, kRemoteAtomic);

    // Work of the victim's own, for acknowledgements, offers and replies to act on.
    for (const size_t bytes : {8, 600, 8}) {
        Buffer* message = peer.sender.allocate(bytes);
        message->size = bytes;
        peer.sender.enqueue(message);
    }
    get.op = Transfer::Op::kGet;
    get.size = 300;
    atomic.op = Transfer::Op::kFetchAdd;
    get.run = atomic.run = [](Completion&) {};
    peer.transfers.start(atomic);

    const auto greet = [&] {
        speaker.send({.granted = 8, .kind = Kind::kHello},
                     bytes_of(Hello{speaker.link_id(), 0, 0, 512, 4096, 1, 0}));
    };
    // Most of what a peer can say is read only after its hello.
    if (input.ConsumeIntegralInRange(0, 7) != 0) greet();
    victim.run();

    uint32_t next = kFirstSequence;
    for (unsigned steps = 0; steps < 24 && input.remaining_bytes() != 0; ++steps) {
        const auto step = input.ConsumeIntegralInRange<uint8_t>(0, 7);
        FragmentHeader header;
        header.sequence = input.ConsumeBool() ? next++ : next + input.ConsumeIntegral<int8_t>();
        header.ack = kFirstSequence + input.ConsumeIntegral<int8_t>();
        header.granted = input.ConsumeIntegral<uint8_t>();
        header.kind = static_cast<Kind>(input.ConsumeIntegralInRange<uint8_t>(0, 12));
        header.flags = input.ConsumeBool();
        header.total = input.ConsumeIntegral<uint8_t>();
        std::string body = input.ConsumeRandomLengthString(kLongestBody);
        // What no fuzzer would guess is filled in.
        const auto overwrite = [&](size_t at, uint64_t word) {
            if (body.size() >= at + sizeof word) std::memcpy(&body[at], &word, sizeof word);
        };
        if (step == 0) {
            speaker.post(view_of(body));
        } else if (step == 1) {
            greet();
        } else if (step == 2 && peer.receiver.has_ring()) {
            const RingOffer ring = peer.receiver.ring_offer();
            const size_t length = sizeof(SlotHeader) + body.size();
            Slot slot{{0, header.ack, static_cast<uint16_t>(length + header.total * 2), 0}, {}};
            std::ranges::copy(view_of(body), slot.payload);
            slot.header.hash = hash_of(slot, length, ring.seed, header.sequence);
            speaker.post(std::as_bytes(std::span(&slot, 1)).first(length), IBV_WR_RDMA_WRITE,
                         ring.address + header.sequence % ring.slots * sizeof slot, ring.keys[0]);
            victim.inbound.absorb_ring(peer);
        } else if (step == 3) {
            header.kind = Kind::kAtomicRequest;
            body.resize(sizeof(AtomicRequest));
            overwrite(0, header.total % 4 | uint64_t{header.granted % 4U} << 32);
            overwrite(offsetof(AtomicRequest, token), window->remote.atomic_token);
            overwrite(offsetof(AtomicRequest, address),
                      reinterpret_cast<uintptr_t>(memory.data()) + header.total);
            speaker.send(header, view_of(body));
        } else if (step == 4 && get.unfinished == 0) {
            peer.transfers.start(get);
        } else {
            if (step == 5) overwrite(0, speaker.link_id());
            speaker.send(header, view_of(body));
        }
        victim.run();
    }
    return 0;
}
