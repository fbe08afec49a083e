// What one engine holds, and costs at rest, after it has exchanged a message with each of its
// peers.
#include <malloc.h>
#include <sys/resource.h>

#include <thread>

#include "contrib/bench/scale/crowd.h"
#include "contrib/bench/scale/figures.h"

namespace openib::scale {
namespace {

class Embedder : public MemoryEvents, public Log {
    void report(std::string_view /*topic*/, std::string_view text) override {
        ADD_FAILURE() << text;
    }
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}
};

struct Costs {
    size_t heap_bytes;
    size_t pinned_bytes;
    double nanoseconds_per_progress;
    int64_t wake_ups_per_second;
};

size_t heap_in_use() {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

int64_t wake_ups_of_other_threads() {
    rusage all{};
    rusage own{};
    getrusage(RUSAGE_SELF, &all);
    getrusage(RUSAGE_THREAD, &own);
    return all.ru_nvcsw - own.ru_nvcsw;
}

// The least of several tries, as other work on the machine can only add to it.
double time_idle_progress(Engine& engine) {
    constexpr unsigned kCalls = 100'000;
    Duration least = Duration::max();
    for (unsigned tries = 0; tries < 50; ++tries) {
        const Time began = Clock::now();
        for (unsigned call = 0; call < kCalls; ++call) engine.progress();
        least = std::min(least, Clock::now() - began);
    }
    return 1e9 * seconds_of(least) / kCalls;
}

Costs costs_with(uint32_t peers) {
    constexpr uint32_t kAhead = 64;
    softhca_use_fabric(nullptr);
    softhca_load_profile("version = 1\n[device soft0]\nqueue_memory = mlx5\nmax_qp = 256k");
    Config config = default_config();
    config.use_datagrams = true;
    config.close_timeout = 1ms;
    Embedder embedder;
    const Fabric crowds_fabric = open_fabric(config, embedder);
    Crowd crowd(crowds_fabric.ports.front(), peers);

    const size_t heap_before = heap_in_use();
    Counters counters;
    Engine engine(config, open_fabric(config, embedder), {crowd, embedder, embedder, counters, {}});
    uint32_t answers = 0;
    const Time deadline = Clock::now() + 5min;
    for (uint32_t sent = 0; answers < peers && Clock::now() < deadline;) {
        for (; sent < peers && sent - answers < kAhead; ++sent) {
            Peer& peer = engine.reach({1, sent + 1});
            Buffer* message = engine.allocate(peer, sizeof(uint64_t));
            std::memset(payload_of(*message), 0, sizeof(uint64_t));
            engine.send(peer, message, 0, sizeof(uint64_t), nullptr);
        }
        crowd.answer();
        engine.progress([&](Peer&, uint8_t, ByteView) { ++answers; });
    }
    EXPECT_EQ(answers, peers);
    for (const Time end = Clock::now() + 2s; Clock::now() < end;) {
        crowd.answer();
        engine.progress();
    }

    const int64_t wake_ups = wake_ups_of_other_threads();
    std::this_thread::sleep_for(4s);
    const int64_t at_rest = (wake_ups_of_other_threads() - wake_ups) / 4;
    const Counters held = engine.counters();
    return {heap_in_use() - heap_before, held.pinned_bytes + held.queue_bytes,
            time_idle_progress(engine), at_rest};
}

TEST(Peers, AHundredThousand) {
    constexpr uint32_t kFew = 16;
    constexpr uint32_t kMany = 100'000;
    const Costs few = costs_with(kFew);
    const Costs many = costs_with(kMany);
    const size_t each = (many.heap_bytes - few.heap_bytes) / (kMany - kFew);
    const double mebibytes = static_cast<double>(many.heap_bytes + many.pinned_bytes) / (1 << 20);
    print_figure("Memory for each of 100,000 peers", fmt::format("{} B", each), "512 B",
                 each <= 512);
    print_figure("The whole engine then, with its pinned buffers and queues",
                 fmt::format("{:.1f} MiB, of which {:.1f} pinned", mebibytes,
                             static_cast<double>(many.pinned_bytes) / (1 << 20)),
                 "64 MiB", mebibytes <= 64);
    print_figure("Idle progress then",
                 fmt::format("{:.0f} ns, and {:.0f} ns with 16 peers",
                             many.nanoseconds_per_progress, few.nanoseconds_per_progress),
                 "within 10%", many.nanoseconds_per_progress <= 1.1 * few.nanoseconds_per_progress);
    print_figure("Its threads at rest",
                 fmt::format("{} wake-ups a second, and {} with 16 peers", many.wake_ups_per_second,
                             few.wake_ups_per_second),
                 "no more", many.wake_ups_per_second <= few.wake_ups_per_second);
}

}  // namespace
}  // namespace openib::scale
