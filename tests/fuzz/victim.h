// The engine's parts on softhca, with none of its threads, so that an input decides all that
// happens.
#pragma once

#include <xxhash.h>

#include "btl_openib/path/worker.h"
#include "btl_openib/peers/peer_manager.h"
#include "contrib/softhca/softhca.h"
#include "tests/fuzz/fuzz.h"

namespace openib {

// Rank 0 of two. Handshakes come and go through its name service.
class Victim : Directory, MemoryEvents, Log {
public:
    static constexpr ProcessName kStranger{0, 1};
    static constexpr uint64_t kStrangersSecret = 77;

    explicit Victim(bool datagrams = false)
        : process(settings(datagrams), open(), {*this, *this, *this, counters_, {}}) {
        // For the sanitizer to check.
        const auto read = [](void*, Peer&, uint8_t, ByteView bytes) {
            XXH3_64bits(bytes.data(), bytes.size());
        };
        worker.add_layer({0, kDetourTag - 1, nullptr, read});
        process.control.run_pending();
    }
    ~Victim() override {
        manager.start_closing();
        worker.stop_datagrams();
        manager.stop_connecting();
        process.control.run_pending();
        worker.destroy_links();
        process.control.run_pending();
    }

    // Hands the bytes in as the next handshake.
    void hear(ByteView bytes) {
        std::exchange(arrived_, {})({Bytes(bytes.begin(), bytes.end())});
        process.control.run_pending();
    }

    // What the engine's threads and the application would do next.
    void run() {
        process.control.run_pending();
        std::unique_lock hold(worker.lock());
        worker.tend();
        const Time now = Clock::now();
        manager.handle_events(now);
        for (WorkItem* peer : manager.take_due(now)) manager.serve(*peer, now, now);
        hold.unlock();
        auto deliver = [this](Peer& peer, uint8_t tag, ByteView bytes) {
            worker.layers().dispatch(peer, tag, bytes);
        };
        while (worker.progress(deliver) != 0) continue;
    }

    // Gives the stranger a card like our own, and queues messages for it.
    void send_to_stranger(std::initializer_list<size_t> sizes) {
        Card card = process.card;
        card.secret = kStrangersSecret;
        card.atomic_device.reset();  // so that our atomics go as requests
        process.hosts.learn(stranger.contact(), std::move(card));
        for (const size_t size : sizes)
            worker.send(stranger.peer(), worker.allocate(stranger.peer(), size), 0, size, nullptr);
    }

    // From our port to itself, which every victim shares.
    Path path() {
        return manager.routes().candidates(manager.peers().named(process.name)).front().path;
    }

    // A request from the stranger that would be accepted.
    Handshake request() const {
        const CardPort& port = process.card.ports[0];
        return {.from = kStranger,
                .secret = process.card.secret,
                .reply_secret = kStrangersSecret,
                .link_id = 1,
                .mtu = port.mtu,
                .reads_in_flight = 1,
                .pkey = partition_of(port.pkeys[0]),
                .from_gid = port.addresses[0].gid,
                .to_gid = port.addresses[0].gid,
                .lid = port.lid};
    }

private:
    static Config settings(bool datagrams) {
        Config config;
        config.fabric.ignore_locality = true;
        config.use_datagrams = datagrams;
        if (!datagrams) config.carriers.datagram_priority = 0;
        config.carriers.name_service_priority = 100;
        config.carriers.datagram_receives = 8;
        config.max_links = 4;
        config.promotion_threshold = 8;
        config.queue_pair.send_depth = 32;
        config.receives = ReceiveLayout{true, kMinReceivePayload, 8, 8};
        config.ring_threshold = 2;
        config.ring_slots = 4;
        return config;
    }

    Fabric open() {
        // A context that stays open keeps the fabric, which is slow to make.
        static const Fabric keeper =
            (softhca_use_fabric(nullptr), open_fabric(settings(false), *this));
        return open_fabric(settings(false), *this);
    }

    ProcessName self() const override { return {}; }
    uint32_t job_size() const override { return 2; }
    uint32_t local_size() const override { return 1; }
    void publish_card(ByteView /*card*/) override {}
    std::optional<Bytes> fetch_card(ProcessName /*process*/) override { return std::nullopt; }
    std::optional<Bytes> fetch_newest_card(ProcessName name) override { return fetch_card(name); }
    void post(ProcessName /*to*/, const std::string& /*key*/, ByteView value) override {
        if (const auto message = decode_handshake(value)) last_posted = message;
    }
    void await(const std::string& /*key*/,
               std::function<void(std::vector<Bytes>)> arrived) override {
        arrived_ = std::move(arrived);
    }
    void report(std::string_view /*topic*/, std::string_view /*text*/) override {}
    bool tracing() const override { return true; }
    void trace(std::string_view /*text*/) override {}

    Counters counters_;
    std::function<void(std::vector<Bytes>)> arrived_;

public:
    std::optional<Handshake> last_posted;
    Process process;
    Worker worker{process, process.name, process.card.secret, counters_,
                  [this] { manager.handle_events(Clock::now()); }};
    PeerManager manager{worker};
    Channel& stranger = ChannelTable::of(worker.peer(kStranger));
};

}  // namespace openib
