// Several engines in one process, each with adapters of its own: softhca's, or the simulator's.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <list>
#include <mutex>

#include "btl_openib/api/engine.h"
#include "contrib/softhca/softhca.h"

namespace openib::engine_test {

using namespace std::chrono_literals;

#ifdef OPENIB_SIMULATED
inline constexpr bool kSimulated = true;
#else
inline constexpr bool kSimulated = false;
#endif

using Action = std::function<void()>;

// `size` random bytes, which differ with `key`. They last for good.
ByteView sample(uint64_t key, size_t size);
inline constexpr size_t kLargestSample = size_t{4} << 20;

bool same_bytes(ByteView one, ByteView other);

// 1 to `usual`, unless the environment variable gives a seed or a range such as 1-1000.
std::vector<uint64_t> seeds(const char* variable, uint64_t usual);

// Whether this program runs on the ConnectX model, which has no iWARP and no connection manager.
bool on_connectx();

// The default settings, with every wait shortened so that a failure takes milliseconds.
// OPENIB_TEST_BACKEND names the fastest back end to use.
Config hasty_config();
// Those, but the default waits in the simulator, where waiting costs nothing.
Config usual_config();

struct Layout {
    unsigned nodes = 2;
    unsigned rails = 1;
    std::string device{};  // softhca's keys for each adapter
    std::string port{};    // and for its port
    Config config = usual_config();
    unsigned nodes_per_host = 1;  // those of one host share its adapters
    bool job_per_node = false;    // as after MPI_Comm_connect
    size_t window_size = size_t{2} << 20;
    // In place of `device` and `port`: all that follows a "[device NAME]" line.
    std::function<std::string(unsigned host, unsigned rail)> adapter{};
    std::function<void(unsigned rank)> before_open{};  // runs before each start of an engine
};

inline constexpr const char* kRoce = "transport = roce";
inline constexpr const char* kIwarp = "transport = iwarp";
inline constexpr const char* kNoAtomics = "atomics = no";
inline constexpr const char* kRcOnly = "ud = no\nsrq = no\natomics = no";
inline constexpr const char* kTiny =
    "max_inline = 0\nmax_qp_wr = 16\nmax_cqe = 1023\nmax_srq_wr = 32\nmax_qp_rd_atom = 1\n"
    "max_msg_sz = 64k";

// Roughly what a ConnectX-6 charges for its queues.
inline constexpr const char* kCostly = "command_us = 250\nqueue_memory = mlx5";

// One of softhca's counters, for all devices together.
inline int64_t device_counter(const char* name) { return softhca_counter(name, nullptr, 0); }

// The name service of a cluster.
class Board {
public:
    using Waiter = std::function<void(std::vector<Bytes>)>;

    void post(const std::string& key, Bytes value);
    void await(const std::string& key, Waiter arrived);
    size_t look_ups_waiting();
    void publish_card(unsigned rank, Bytes card);
    std::optional<Bytes> card_of(unsigned rank);
    void edit_card(unsigned rank, const std::function<void(Bytes&)>& edit);

    // Sees each handshake before it is posted, on an engine's thread. Set it before any traffic.
    std::function<void(Bytes&)> tamper;
    // Runs before each look-up of a card, on the thread that asks. False refuses it.
    std::function<bool(unsigned asker, unsigned owner)> on_card_look_up;

private:
    std::mutex mutex_;
    std::map<unsigned, Bytes> cards_;
    std::map<std::string, std::vector<Bytes>> values_;
    std::map<std::string, Waiter> waiting_;
};

class Cluster;

// One process. It checks all that it receives. Apart from `engine`, it is for one thread.
// It watches no memory, so a key is dead as soon as its buffer is deregistered.
class Node : Directory, MemoryEvents, Log {
public:
    // Messages with higher tags are not the node's own, and go to `on_other_message`.
    static constexpr uint8_t kTags = 128;

    Node(Cluster& cluster, unsigned rank);
    ~Node() override { close(); }
    // Starts an engine, as the constructor does.
    void open();

    void close();
    int progress();
    Peer& peer(unsigned rank);
    void release(unsigned rank);
    // Messages from that rank may now be lost.
    void stop_expecting(unsigned from) { expected_.erase(from); }
    Counters counters() { return engine ? engine->counters() : counters_; }
    std::vector<std::string> reports(std::string_view topic = "");
    std::vector<health::Event> events(health::Kind kind);
    std::string adapter(unsigned rail = 0) const;
    void arm(const std::string& faults, unsigned rail = 0);
    void set_link(softhca_link state, unsigned rail = 0) const;

    // `then` runs at the receiver, after the check.
    Engine::Sent send(unsigned to, size_t size, Action then = {});
    // `then` runs on success. Buffers that are not `registered` are copied by the engine.
    void put(unsigned to, size_t offset, ByteView bytes, bool registered = true, Action then = {});
    void get(unsigned from, size_t offset, ByteView expected, bool registered = true,
             Action then = {});
    void get(unsigned from, const void* address, const RemoteKey& key, ByteView expected,
             bool registered, Action then);
    // On the first word of the window. With `compare`, a compare-and-swap.
    void atomic(unsigned on, uint64_t operand, std::optional<uint64_t> compare,
                std::function<void(uint64_t)> then);

    std::byte* window() const { return window_.get(); }
    uint64_t first_word() const;

    const unsigned rank;
    std::optional<Engine> engine;
    std::vector<ibv_context*> contexts;  // by rail
    Region* window_region = nullptr;
    bool in_mpi = true;  // otherwise the cluster leaves it to its progress thread
    unsigned failed_transfers = 0;
    std::vector<unsigned> lost_peers;
    std::function<void(Peer&, uint8_t, ByteView)> on_other_message;

private:
    friend class Cluster;

    struct Expected {
        uint8_t tag;
        ByteView bytes;
        Action then;
    };

    struct Operation : Transfer {
        Node* node = nullptr;
        std::unique_ptr<std::byte[]> buffer;
        Region* held = nullptr;
        std::function<void(Operation&)> done;
        std::list<Operation>::iterator place;
    };

    ProcessName name_of(unsigned other) const;
    ProcessName self() const override { return name_of(rank); }
    uint32_t job_size() const override;
    uint32_t local_size() const override;
    void publish_card(ByteView card) override;
    std::optional<Bytes> fetch_card(ProcessName process) override;
    std::optional<Bytes> fetch_newest_card(ProcessName process) override {
        return fetch_card(process);
    }
    void post(ProcessName to, const std::string& key, ByteView value) override;
    void await(const std::string& key, Board::Waiter arrived) override;
    void report(std::string_view topic, std::string_view text) override;
    bool tracing() const override;
    void trace(std::string_view text) override;

    void check(Peer& from, uint8_t tag, ByteView bytes);
    Operation& prepare(Transfer::Op op, size_t size, std::optional<Rights> rights);
    static void on_transfer(Completion& completion);

    Cluster& cluster_;
    Counters counters_;
    std::unique_ptr<std::byte[]> window_;
    RemoteKey window_key_;
    std::vector<Peer*> peers_;
    std::map<unsigned, std::list<Expected>> expected_;  // by sender; none is empty
    std::list<Operation> operations_;
    uint64_t sent_ = 0;
    std::mutex reports_mutex_;
    std::vector<std::pair<std::string, std::string>> reports_;
    std::vector<health::Event> events_;
};

// At its end it checks that every verbs object and descriptor has been given back.
class Cluster {
public:
    explicit Cluster(Layout shape = {});
    ~Cluster();

    Node& operator[](unsigned rank) { return nodes_[rank]; }
    unsigned size() const { return layout.nodes; }
    uint64_t total(uint64_t Counters::*counter);

    // Each runs the nodes that are in MPI. A failure means a hang, or a failed check on the way.
    testing::AssertionResult run_until(const std::function<bool()>& done);
    testing::AssertionResult settle();
    void run_for(Duration time);
    int step();

    // Whether every message has arrived and every transfer has ended.
    bool is_settled() const;
    // What each node still waits for.
    std::string describe();

    Board board;
    const Layout layout;
    Duration patience = kSimulated ? 300s : 30s;  // before a wait counts as a hang

private:
    const size_t descriptors_;
    std::deque<Node> nodes_;
};

}  // namespace openib::engine_test
