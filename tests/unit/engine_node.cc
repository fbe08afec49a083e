#include <iostream>
#include <random>

#include "tests/unit/engine_rig.h"

namespace openib::engine_test {

bool same_bytes(ByteView one, ByteView other) {
    return one.size() == other.size() &&
           (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

ByteView sample(uint64_t key, size_t size) {
    constexpr size_t kOffsets = 65521;
    static const std::vector<uint64_t> words = [] {
        std::vector<uint64_t> made((kLargestSample + kOffsets) / sizeof(uint64_t) + 1);
        std::ranges::generate(made, std::mt19937_64(1));
        return made;
    }();
    return std::as_bytes(std::span(words)).subspan(key * 7919 % kOffsets, size);
}

Node::Node(Cluster& cluster, unsigned rank)
    : rank(rank), cluster_(cluster), window_(new std::byte[cluster.layout.window_size]()) {
    open();
}

void Node::open() {
    if (cluster_.layout.before_open) cluster_.layout.before_open(rank);
    Config config = cluster_.layout.config;
    peers_.assign(cluster_.size(), nullptr);
    contexts.clear();
    for (unsigned rail = 0; rail < cluster_.layout.rails; ++rail)
        config.fabric.if_include += adapter(rail) + ",";
    Fabric fabric = open_fabric(config, *this);
    for (const auto& device : fabric.devices) contexts.push_back(device->context.get());
    const auto note_loss = [this](Peer& lost) { lost_peers.push_back(lost.name.rank); };
    const auto note_event = [this](health::Event event) {
        trace(describe(event));
        const std::lock_guard hold(reports_mutex_);
        events_.push_back(std::move(event));
    };
    engine.emplace(config, std::move(fabric),
                   Host{*this, *this, *this, counters_, note_loss, note_event});
    window_region = engine->register_memory(window(), cluster_.layout.window_size,
                                            kRemoteRead | kRemoteWrite | kRemoteAtomic);
    window_key_ = window_region->remote;
}

void Node::close() {
    engine.reset();
    EXPECT_EQ(counters_.pinned_bytes, 0U);
    EXPECT_EQ(counters_.connections, 0U);
    EXPECT_EQ(counters_.queue_bytes, 0U);
}

int Node::progress() {
    return engine->progress([this](Peer& from, uint8_t tag, ByteView bytes) {
        tag >= kTags ? on_other_message(from, tag, bytes) : check(from, tag, bytes);
    });
}

Peer& Node::peer(unsigned other) {
    if (!peers_[other]) peers_[other] = &engine->reach(name_of(other));
    return *peers_[other];
}

void Node::release(unsigned other) { engine->release(*std::exchange(peers_[other], nullptr)); }

std::string Node::adapter(unsigned rail) const {
    return fmt::format("n{}r{}", rank / cluster_.layout.nodes_per_host, rail);
}

void Node::arm(const std::string& faults, unsigned rail) {
    EXPECT_EQ(softhca_arm_context_faults(contexts[rail], faults.c_str()), 0);
}

void Node::set_link(softhca_link state, unsigned rail) const {
    EXPECT_EQ(softhca_set_link(adapter(rail).c_str(), 1, state), 0);
}

uint64_t Node::first_word() const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(window())).load();
}

Engine::Sent Node::send(unsigned to, size_t size, Action then) {
    const auto tag = static_cast<uint8_t>(++sent_ % kTags);
    const ByteView bytes = sample(sent_, size);
    cluster_[to].expected_[rank].push_back({tag, bytes, std::move(then)});
    const auto fill = [&](std::byte* payload) { std::memcpy(payload, bytes.data(), size); };
    if (size <= kRingPayload && engine->try_send(peer(to), tag, size, fill))
        return Engine::Sent::kDone;
    Buffer* buffer = engine->allocate(peer(to), size);
    fill(payload_of(*buffer));
    return engine->send(peer(to), buffer, tag, size, nullptr);
}

void Node::check(Peer& from, uint8_t tag, ByteView bytes) {
    auto& queue = expected_[from.name.rank];
    ASSERT_FALSE(queue.empty()) << "rank " << rank << " got a message too many";
    const Expected next = std::move(queue.front());
    queue.pop_front();
    if (queue.empty()) expected_.erase(from.name.rank);
    ASSERT_TRUE(tag == next.tag && same_bytes(bytes, next.bytes))
        << fmt::format("rank {} got {} bytes with tag {} from rank {}, for {} with tag {}", rank,
                       bytes.size(), tag, from.name.rank, next.bytes.size(), next.tag);
    if (next.then) next.then();
}

Node::Operation& Node::prepare(Transfer::Op op, size_t size, std::optional<Rights> rights) {
    Operation& operation = operations_.emplace_front();
    operation.place = operations_.begin();
    operation.node = this;
    operation.run = on_transfer;
    operation.op = op;
    operation.buffer.reset(new std::byte[size]);
    operation.local = std::memset(operation.buffer.get(), 0, size);
    operation.size = size;
    if (rights) operation.held = engine->register_memory(operation.local, size, *rights);
    operation.region = operation.held;
    return operation;
}

void Node::on_transfer(Completion& completion) {
    auto& operation = static_cast<Operation&>(completion);
    Node& node = *operation.node;
    if (operation.held) node.engine->deregister_memory(operation.held);
    if (operation.failed) {
        ++node.failed_transfers;
    } else {
        operation.done(operation);
    }
    node.operations_.erase(operation.place);
}

void Node::put(unsigned to, size_t offset, ByteView bytes, bool registered, Action then) {
    Operation& operation = prepare(Transfer::Op::kPut, bytes.size(),
                                   registered ? std::optional<Rights>(0) : std::nullopt);
    std::memcpy(operation.local, bytes.data(), bytes.size());
    const std::byte* target = cluster_[to].window() + offset;
    operation.remote_address = reinterpret_cast<uintptr_t>(target);
    operation.key = cluster_[to].window_key_;
    operation.done = [=](Operation&) {
        ASSERT_TRUE(same_bytes({target, bytes.size()}, bytes))
            << "a put of " << bytes.size() << " bytes completed, and is not visible";
        if (then) then();
    };
    engine->start(peer(to), operation);
}

void Node::get(unsigned from, size_t offset, ByteView expected, bool registered, Action then) {
    const Node& target = cluster_[from];
    get(from, target.window() + offset, target.window_key_, expected, registered, std::move(then));
}

void Node::get(unsigned from, const void* address, const RemoteKey& key, ByteView expected,
               bool registered, Action then) {
    Operation& operation = prepare(Transfer::Op::kGet, expected.size(),
                                   registered ? std::optional(kGetDestination) : std::nullopt);
    operation.remote_address = reinterpret_cast<uintptr_t>(address);
    operation.key = key;
    operation.done = [=](Operation& ended) {
        ASSERT_TRUE(same_bytes({ended.buffer.get(), expected.size()}, expected))
            << "a get of " << expected.size() << " bytes brought the wrong ones";
        if (then) then();
    };
    engine->start(peer(from), operation);
}

void Node::atomic(unsigned on, uint64_t operand, std::optional<uint64_t> compare,
                  std::function<void(uint64_t)> then) {
    Operation& operation = prepare(compare ? Transfer::Op::kCompareSwap : Transfer::Op::kFetchAdd,
                                   sizeof(uint64_t), std::nullopt);
    operation.remote_address = reinterpret_cast<uintptr_t>(cluster_[on].window());
    operation.key = cluster_[on].window_key_;
    operation.operand = operand;
    operation.compare = compare.value_or(0);
    operation.done = [then = std::move(then)](Operation& ended) {
        then(*read_plain<uint64_t>({ended.buffer.get(), ended.size}));
    };
    engine->start(peer(on), operation);
}

ProcessName Node::name_of(unsigned other) const {
    return {cluster_.layout.job_per_node ? 1 + other : 1, other};
}

uint32_t Node::job_size() const { return cluster_.size(); }

uint32_t Node::local_size() const { return cluster_.layout.nodes_per_host; }

void Node::publish_card(ByteView card) {
    cluster_.board.publish_card(rank, {card.begin(), card.end()});
}

std::optional<Bytes> Node::fetch_card(ProcessName process) {
    Board& board = cluster_.board;
    if (board.on_card_look_up && !board.on_card_look_up(rank, process.rank)) return std::nullopt;
    return board.card_of(process.rank);
}

void Node::post(ProcessName /*to*/, const std::string& key, ByteView value) {
    Bytes bytes(value.begin(), value.end());
    if (cluster_.board.tamper && bytes.size() == sizeof(Handshake)) cluster_.board.tamper(bytes);
    cluster_.board.post(key, std::move(bytes));
}

void Node::await(const std::string& key, Board::Waiter arrived) {
    cluster_.board.await(key, std::move(arrived));
}

void Node::report(std::string_view topic, std::string_view text) {
    trace(text);
    const std::lock_guard hold(reports_mutex_);
    reports_.emplace_back(topic, text);
}

std::vector<std::string> Node::reports(std::string_view topic) {
    const std::lock_guard hold(reports_mutex_);
    std::vector<std::string> texts;
    for (const auto& [its_topic, text] : reports_) {
        if (its_topic.starts_with(topic)) texts.push_back(text);
    }
    return texts;
}

std::vector<health::Event> Node::events(health::Kind kind) {
    const std::lock_guard hold(reports_mutex_);
    std::vector<health::Event> found;
    std::ranges::copy_if(events_, std::back_inserter(found),
                         [&](const health::Event& event) { return event.kind == kind; });
    return found;
}

bool Node::tracing() const { return std::getenv("OPENIB_TEST_TRACE") != nullptr; }

void Node::trace(std::string_view text) {
    static const Time start = Clock::now();
    if (tracing())
        std::cerr << fmt::format("{:6} ms, rank {}: {}\n", (Clock::now() - start) / 1ms, rank,
                                 text);
}

}  // namespace openib::engine_test
