// An input is a series of steps by a connected peer: sends, and writes to the ring that it was
// given. They travel over a queue pair, so they meet all that a real peer's would.
#include <fuzzer/FuzzedDataProvider.h>

#include "tests/fuzz/victim.h"

using namespace openib;

namespace {

// Speaks by itself, on a queue pair of a second engine's adapter.
class Speaker {
public:
    explicit Speaker(Victim& victim)
        : queue_pair_(own_.worker.domain(), *own_.worker.adapters()[0], 1, 0, {}) {
        Handshake request = victim.request();
        request.qpn = queue_pair_.qpn;
        request.psn = queue_pair_.psn;
        victim.hear(bytes_of(request));
        const Handshake reply = *victim.last_posted;
        link_id_ = reply.link_id;
        queue_pair_.connect({address_vector(own_.process.fabric.ports[0], own_.path(),
                                            own_.process.config.queue_pair),
                             reply.mtu, 1, reply.qpn, reply.psn});
    }

    uint64_t link_id() const { return link_id_; }

    void post(ByteView bytes, ibv_wr_opcode opcode = IBV_WR_SEND, uint64_t address = 0,
              uint32_t key = 0) {
        ibv_sge segment{reinterpret_cast<uintptr_t>(bytes.data()),
                        static_cast<uint32_t>(bytes.size()), 0};
        ibv_send_wr request{};
        request.opcode = opcode;
        request.wr_id = kSendRequest;
        request.send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
        request.sg_list = &segment;
        request.num_sge = 1;
        request.wr.rdma = {address, key};
        ibv_send_wr* refused = nullptr;
        ibv_post_send(queue_pair_.qp, &request, &refused);
    }

    // Gives the ring that the victim has offered last.
    std::optional<RingOffer> listen() {
        const std::lock_guard hold(own_.worker.lock());
        for (ibv_wc completion{}; queue_pair_.adapter.poll(&completion, 1) == 1;) {
            if (completion.wr_id & kRequestKinds) continue;
            Buffer* buffer = buffer_of_receive(completion.wr_id);
            if (completion.status == IBV_WC_SUCCESS && header_of(*buffer).kind == Kind::kRingOffer)
                ring_ = read_plain<RingOffer>({payload_of(*buffer), sizeof(RingOffer)});
            queue_pair_.adapter.shared_receives()->repost(buffer);
        }
        return ring_;
    }

    void send(const FragmentHeader& header, ByteView body) {
        Bytes bytes(sizeof header + body.size());
        std::memcpy(bytes.data(), &header, sizeof header);
        std::ranges::copy(body, bytes.begin() + sizeof header);
        post(bytes);
    }

private:
    Victim own_;
    QueuePair queue_pair_;
    uint64_t link_id_;
    std::optional<RingOffer> ring_;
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
    const Region* window = victim.process.cache.acquire(memory.data(), 8, kRemoteAtomic);
    const auto start = [&](Transfer& transfer) {
        if (victim.stranger.open()) victim.worker.start(victim.stranger.peer(), transfer);
    };

    // Work of the victim's own, for acknowledgements, offers and replies to act on.
    victim.send_to_stranger({8, 600, 8});
    get.op = Transfer::Op::kGet;
    get.size = 300;
    atomic.op = Transfer::Op::kFetchAdd;
    get.run = atomic.run = [](Completion&) {};
    start(atomic);

    const auto greet = [&] {
        FragmentHeader hello = header_for(Kind::kHello);
        hello.granted = 8;
        speaker.send(hello, bytes_of(Hello{speaker.link_id(), 0, 0, 512, 4096, 1, 0, 0, 1}));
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
        header.kind = static_cast<Kind>(input.ConsumeIntegralInRange<uint8_t>(0, 31));
        header.flags = input.ConsumeIntegralInRange<uint8_t>(0, 7);
        header.detail = input.ConsumeIntegral<uint8_t>();
        std::string body = input.ConsumeRandomLengthString(kLongestBody);
        // What no fuzzer would guess is filled in.
        const auto overwrite = [&](size_t at, uint64_t word) {
            if (body.size() >= at + sizeof word) std::memcpy(&body[at], &word, sizeof word);
        };
        const std::optional<RingOffer> offer = speaker.listen();
        if (step == 0) {
            speaker.post(view_of(body));
        } else if (step == 1) {
            greet();
        } else if (step == 2 && offer) {
            const RingOffer ring = *offer;
            const size_t length = sizeof(SlotHeader) + body.size();
            Slot slot{{0, header.ack, static_cast<uint16_t>(length + header.detail * 2), 0}, {}};
            std::ranges::copy(view_of(body), slot.payload);
            slot.header.hash = hash_of(slot, length, ring.seed, header.sequence);
            speaker.post(std::as_bytes(std::span(&slot, 1)).first(length), IBV_WR_RDMA_WRITE,
                         ring.address + header.sequence % ring.slots * sizeof slot, ring.keys[0]);
        } else if (step == 3) {
            header.kind = Kind::kAtomicRequest;
            body.resize(sizeof(AtomicRequest));
            overwrite(0, header.detail % 4 | uint64_t{header.granted % 4U} << 32);
            overwrite(offsetof(AtomicRequest, token), window->remote.atomic_token);
            overwrite(offsetof(AtomicRequest, address),
                      reinterpret_cast<uintptr_t>(memory.data()) + header.detail);
            speaker.send(header, view_of(body));
        } else if (step == 4 && get.unfinished == 0) {
            start(get);
        } else {
            if (step == 5) overwrite(0, speaker.link_id());
            speaker.send(header, view_of(body));
        }
        victim.run();
    }
    return 0;
}
