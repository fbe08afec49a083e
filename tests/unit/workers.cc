// Data paths without a peer manager: the test reads their events and gives the commands.
#include <thread>

#include "btl_openib/path/worker.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

class SoleRank : public Directory, public MemoryEvents, public Log {
    ProcessName self() const override { return {}; }
    uint32_t job_size() const override { return 2; }
    uint32_t local_size() const override { return 1; }
    void publish_card(ByteView /*card*/) override {}
    std::optional<Bytes> fetch_card(ProcessName /*process*/) override { return std::nullopt; }
    std::optional<Bytes> fetch_newest_card(ProcessName name) override { return fetch_card(name); }
    void post(ProcessName /*to*/, const std::string& /*key*/, ByteView /*value*/) override {}
    void await(const std::string& /*key*/, Board::Waiter /*arrived*/) override {}
    void report(std::string_view /*topic*/, std::string_view text) override {
        ADD_FAILURE() << text;
    }
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}
};

// A worker, and the thread's worth of state that drives it.
class Side {
public:
    Side(Process& process, uint32_t number)
        : name{0, number},
          card(process.card),
          worker(process, name, card.secret + 2 * number, counters,
                 [this] { worker.take_events(); }) {
        card.secret += 2 * number;
        Port port = process.fabric.ports.front();
        worker.open_port(port);
        card.ports = {port.card};
    }

    void aim_at(const Side& other, RemoteHosts& hosts) {
        const std::lock_guard hold(worker.lock());
        peer_ = &worker.peer(other.name);
        ChannelControl& channel = ChannelTable::of(*peer_);
        hosts.learn(channel.contact(), other.card);
        channel.aim_datagrams(hosts.candidates(channel.contact()).front().path);
    }

    void link_with(const std::shared_ptr<QueuePair>& own, const QueuePair& other,
                   const Path& path) {
        const Process& process = worker.domain().process;
        own->connect({address_vector(process.fabric.ports.front(), path, process.config.queue_pair),
                      path.mtu,
                      1,
                      other.qpn,
                      other.psn,
                      {}});
        const std::lock_guard hold(worker.lock());
        ChannelTable::of(*peer_).add_link(own, {path, 1, name.rank == 0});
    }

    // Sends so many messages, and checks that as many arrive in order. `unfinished` counts the
    // sides.
    void exchange(unsigned count, std::atomic<int>& unfinished) {
        const unsigned end = received_ + count;
        auto check = [this](Peer& /*from*/, uint8_t /*tag*/, ByteView bytes) {
            EXPECT_TRUE(std::ranges::equal(bytes, message(received_))) << received_;
            ++received_;
        };
        for (unsigned number = received_; number < end; ++number) {
            Buffer* buffer = worker.allocate(*peer_, message(number).size());
            copy_bytes(message(number), payload_of(*buffer));
            worker.send(*peer_, buffer, 0, message(number).size(), nullptr);
        }
        const Time give_up_at = Clock::now() + 30s;
        for (bool finished = false; unfinished != 0 && Clock::now() < give_up_at;) {
            if (!finished && received_ == end && worker.has_acknowledged_all(*peer_)) {
                finished = true;
                --unfinished;
            }
            worker.progress(check);
            const std::lock_guard hold(worker.lock());
            ChannelTable::of(*peer_).tend(Clock::now(), false);
            if (Worker::is_linked(*peer_)) ChannelTable::of(*peer_).ask_for_acknowledgement();
        }
        EXPECT_EQ(received_, end);
    }

    const ProcessName name;
    Card card;
    Counters counters;
    Worker worker;

private:
    static ByteView message(unsigned number) { return sample(number, number * 37 % 3000); }

    Peer* peer_ = nullptr;
    unsigned received_ = 0;
};

// They share the process's ports, budget, registration cache and control plane, and no lock.
TEST(Workers, TwoRunSideBySideInOneProcess) {
    constexpr unsigned kMessages = 500;
    softhca_use_fabric(nullptr);
    Config config = hasty_config();
    config.use_datagrams = true;
    SoleRank rank;
    Counters counters;
    Process process(config, open_fabric(config, rank), {rank, rank, rank, counters, {}});
    Side first(process, 0);
    Side second(process, 1);
    process.hosts.set_own_card(first.card);
    process.control.start();
    first.aim_at(second, process.hosts);
    second.aim_at(first, process.hosts);
    const auto exchange = [&] {
        std::atomic unfinished = 2;
        const std::jthread other([&] { second.exchange(kMessages, unfinished); });
        first.exchange(kMessages, unfinished);
    };

    exchange();
    const uint64_t datagrams = first.counters.datagram_messages;
    EXPECT_GT(datagrams, 0U);
    EXPECT_EQ(first.counters.send_messages, 0U);

    const auto queue_pair_of = [](Side& side) {
        return std::make_shared<QueuePair>(side.worker.domain(), *side.worker.adapters()[0], 1, 0,
                                           LinkSlot());
    };
    {
        const std::array ends{queue_pair_of(first), queue_pair_of(second)};
        const Path path = complete(candidate_paths(first.card, second.card, config.fabric).front(),
                                   CarrierKind::kDatagram, second.card);
        second.link_with(ends[1], *ends[0], path);
        first.link_with(ends[0], *ends[1], path);  // its hello must find the other end connected
    }
    exchange();
    for (const Side* side : {&first, &second}) {
        EXPECT_EQ(side->counters.connections, 1U);
        EXPECT_GT(side->counters.send_messages + side->counters.ring_messages, 0U);
    }

    process.control.stop();
    first.worker.destroy_links();
    second.worker.destroy_links();
    process.control.run_pending();
}

}  // namespace
}  // namespace openib::engine_test
