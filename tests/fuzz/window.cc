// An input is a series of messages for a window whose origin awaits replies. Each is its length in
// words, a byte that chooses its tag and trims it, its header's last word, and its body.
#include "btl_openib/window/dispatcher.h"
#include "contrib/softhca/softhca.h"
#include "tests/fuzz/fuzz.h"

namespace {

using namespace openib;
using namespace openib::window;

// An engine that has only itself to talk to. Every rank of the window is that peer.
class Loner final : Directory, MemoryEvents, Log, public Runner {
public:
    Loner() {
        softhca_use_fabric(nullptr);
        Config config;
        config.fabric.ignore_locality = true;
        engine.emplace(config, open_fabric(config, *this),
                       Host{*this, *this, *this, counters_, {}});
    }

    Peer* reach(uint32_t /*rank*/) override { return &engine->reach({}); }
    void poll() override { std::abort(); }

    std::optional<Engine> engine;

private:
    ProcessName self() const override { return {}; }
    uint32_t job_size() const override { return 1; }
    uint32_t local_size() const override { return 1; }
    void publish_card(ByteView /*card*/) override {}
    std::optional<Bytes> fetch_card(ProcessName /*process*/) override { return std::nullopt; }
    std::optional<Bytes> fetch_newest_card(ProcessName /*process*/) override {
        return std::nullopt;
    }
    void post(ProcessName /*to*/, const std::string& /*key*/, ByteView /*value*/) override {}
    void await(const std::string& /*key*/,
               std::function<void(std::vector<Bytes>)> /*arrived*/) override {}
    void report(std::string_view /*topic*/, std::string_view /*text*/) override {}
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}

    Counters counters_;
};

constexpr size_t kWindowSize = 200;

void fetch_from_rank_1(Window& window, Bytes& result) {
    bool pending = false;
    insist(window.access({.rank = 1,
                          .target = {0, result.size()},
                          .origin = {},
                          .result = {reinterpret_cast<uintptr_t>(result.data()), result.size()},
                          .op = Op::kNoOp,
                          .fetches = true,
                          .atomic = true},
                         pending) == Status::kOk);
}

// Lets an input reach a dynamic window's memory without guessing its address.
void aim_at(const Bytes& memory, Bytes& message, size_t offset) {
    if (offset + sizeof(uint64_t) > message.size()) return;
    const uint64_t address = *read_plain<uint64_t>(ByteView(message).subspan(offset)) +
                             reinterpret_cast<uintptr_t>(memory.data());
    std::memcpy(&message[offset], &address, sizeof address);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static Loner& loner = *new Loner;
    static Peer& peer = *loner.reach(0);
    // All on the heap, where the sanitizer sees a byte too many.
    Bytes memory(kWindowSize);
    std::array results = {Bytes(8), Bytes(24)};
    Setup setup;
    setup.ranks = 2;
    setup.dynamic = size % 2 != 0;
    setup.base = memory.data();
    setup.size = setup.dynamic ? 0 : memory.size();

    Dispatcher dispatcher(*loner.engine, [](ProcessName) {});
    loner.engine->remove_layer(kRequestTag);  // what the window sends is dropped
    ServedWindow window(dispatcher, loner, setup);
    if (setup.dynamic) {
        window.attach(memory.data(), memory.size());
    } else {
        window.describe_all({window.descriptor(), window.descriptor()});
    }
    window.epochs().lock_all(false);
    for (Bytes& result : results) fetch_from_rank_1(window, result);

    for (size_t at = 0; size - at >= 3;) {
        const uint8_t choice = data[at + 1];
        const Header header{setup.id, 1, data[at + 2]};
        const size_t body = std::min(size_t{data[at]} * 8 + (choice >> 5), size - at - 3);
        Bytes message(sizeof header + body);
        std::memcpy(message.data(), &header, sizeof header);
        std::memcpy(message.data() + sizeof header, data + at + 3, body);
        if (setup.dynamic) aim_at(memory, message, sizeof header + size_t{choice >> 2 & 3U} * 8);
        dispatcher.deliver(peer, kRequestTag + (choice & 3) % 3, message);
        at += 3 + body;
    }
    while (loner.engine->progress() != 0) continue;
    return 0;
}
