// The engine's parts on softhca, with no service thread, so that an input decides all that happens.
#pragma once

#include "btl_openib/engine/supervisor.h"
#include "contrib/softhca/softhca.h"
#include "tests/fuzz/fuzz.h"

namespace openib {

// Rank 0 of two. Handshakes come and go through its name service.
class Victim : Directory, MemoryEvents, Log {
public:
    static constexpr ProcessName kStranger{0, 1};

    Victim() : core(settings(), open(), {*this, *this, *this, counters_, {}}) {
        core.connector.start_listening({});
    }

    // Hands the bytes in as rank 1's next handshake.
    void hear(ByteView bytes) {
        std::exchange(from_stranger_, {})({bytes.begin(), bytes.end()});
        for (const Connector::Source& source : core.connector.sources()) source.on_readable();
    }

    // What the service thread and the application would do next.
    void run() {
        inbound.absorb();
        for (Chore* chore : core.agenda.take())
            supervisor.serve(static_cast<Peer&>(*chore), Clock::now());
        for (Peer* peer : supervisor.take_card_requests()) supervisor.on_card(*peer, core.card);
        while (Completion* completion = core.mailbox.take_completion())
            completion->run(*completion);
        while (Buffer* message = core.mailbox.take_message()) {
            XXH3_64bits(message->data, message->size);  // for the sanitizer to check
            release(message);
        }
    }

    // A request from rank 1 that would be accepted.
    Handshake request() const {
        const CardPort& port = core.card.ports[0];
        return {.from = kStranger,
                .secret = core.card.secret,
                .link_id = 1,
                .mtu = port.mtu,
                .reads_in_flight = 1,
                .pkey = partition_of(port.pkeys[0]),
                .from_gid = port.addresses[0].gid,
                .to_gid = port.addresses[0].gid,
                .lid = port.lid};
    }

private:
    static Config settings() {
        Config config;
        config.fabric.ignore_locality = true;
        config.carriers.datagram_priority = 0;
        config.queue_pair.cq_size = 256;
        config.queue_pair.send_depth = 32;
        config.receives = ReceiveLayout{true, kMinReceivePayload, 8, 8};
        config.ring_threshold = 2;
        config.ring_slots = 4;
        config.atomics = AtomicsMode::kSoftware;
        return config;
    }

    Fabric open() {
        // A context that stays open keeps the fabric, which is slow to make.
        static const Fabric keeper = (softhca_use_fabric(nullptr), open_fabric(settings(), *this));
        return open_fabric(settings(), *this);
    }

    ProcessName self() const override { return {}; }
    uint32_t job_size() const override { return 2; }
    void publish_card(ByteView /*card*/) override {}
    std::optional<Bytes> fetch_card(ProcessName /*process*/) override { return std::nullopt; }
    void post(const std::string& /*key*/, ByteView value) override {
        if (const auto message = decode_handshake(value)) last_posted = message;
    }
    void await(const std::string& key, std::function<void(Bytes)> arrived) override {
        if (key.substr(0, key.rfind('.')).ends_with(".1")) from_stranger_ = std::move(arrived);
    }
    bool watch(ReleaseLog& /*log*/) override { return false; }
    void unwatch() override {}
    void report(std::string_view /*topic*/, std::string_view /*text*/) override {}
    bool tracing() const override { return true; }
    void trace(std::string_view /*text*/) override {}

    Counters counters_;
    std::function<void(Bytes)> from_stranger_;

public:
    std::optional<Handshake> last_posted;
    Core core;
    Inbound inbound{core};
    Supervisor supervisor{core, inbound};
};

}  // namespace openib
