// Windows on the engine, without MPI.
#pragma once

#include "btl_openib/window/dispatcher.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {

using window::Element;
using window::Op;
using window::Status;

// One node's window of 64-bit words. A call that waits runs the whole cluster.
class WindowRank final : window::Runner {
public:
    static constexpr size_t kWords = 16384;

    WindowRank(Cluster& cluster, unsigned rank, bool dynamic)
        : dispatcher(*cluster[rank].engine, [this](ProcessName) { ++malformed; }),
          cluster_(cluster),
          node_(cluster[rank]) {
        window::Setup setup;
        setup.id = 1;
        setup.rank = rank;
        setup.ranks = cluster.size();
        setup.dynamic = dynamic;
        setup.base = dynamic ? nullptr : words.data();
        setup.size = dynamic ? 0 : kWords * 8;
        setup.defer_locks = true;
        window.emplace(dispatcher, static_cast<Runner&>(*this), std::move(setup));
        if (dynamic) window->attach(words.data(), kWords * 8);
        origin = dynamic ? reinterpret_cast<intptr_t>(words.data()) : 0;
        const auto count = [](void* context, Peer& peer, uint8_t tag, ByteView bytes) {
            auto& self = *static_cast<WindowRank*>(context);
            self.dispatcher.deliver(peer, tag, bytes);
            ++self.messages;
        };
        node_.engine->add_layer({window::kRequestTag, window::kNoticeTag, this, count});
    }

    // Without `operand` it only fetches, and without `result` it does not.
    Status access(const WindowRank& target, size_t first, size_t count, Op op, bool atomic,
                  const uint64_t* operand, uint64_t* result) {
        const uint64_t size = count * 8;
        if (!atomic && try_short(target, first, size, operand, result)) return Status::kOk;
        bool pending = false;
        return window->access({.rank = target.rank(),
                               .displacement = target.origin + static_cast<int64_t>(first * 8),
                               .target = {0, size},
                               .origin = {reinterpret_cast<uintptr_t>(operand), size},
                               .result = {reinterpret_cast<uintptr_t>(result), size},
                               .op = op,
                               .element = atomic ? Element::kUint64 : Element::kOpaque,
                               .fetches = result != nullptr,
                               .atomic = atomic,
                               .granule = atomic ? 8U : 1U},
                              pending);
    }

    Status add(const WindowRank& target, uint64_t term, uint64_t* old = nullptr) {
        return access(target, 0, 1, Op::kSum, true, &term, old);
    }

    uint32_t rank() const { return node_.rank; }
    window::Epochs& epochs() { return window->epochs(); }

    std::vector<uint64_t> words = std::vector<uint64_t>(kWords);
    int64_t origin = 0;      // of displacements
    unsigned shortcuts = 0;  // puts and gets that Window::try_short took
    std::atomic<unsigned> messages{0};
    std::atomic<unsigned> malformed{0};
    window::Dispatcher dispatcher;
    std::optional<window::ServedWindow> window;

private:
    // As osc/openib does.
    bool try_short(const WindowRank& target, size_t first, size_t size, const uint64_t* operand,
                   uint64_t* result) {
        const int64_t at = target.origin + static_cast<int64_t>(first * 8);
        const bool taken =
            size <= ShortTransfers::kLargest &&
            (result ? window->try_short<Transfer::Op::kGet>(target.rank(), at, result, size)
                    : window->try_short<Transfer::Op::kPut>(target.rank(), at,
                                                            const_cast<uint64_t*>(operand), size));
        shortcuts += taken;
        return taken;
    }

    Peer* reach(uint32_t other) override {
        return &node_.engine->reach({cluster_.layout.job_per_node ? 1 + other : 1, other});
    }

    void poll() override {
        if (cluster_.step() == 0) std::this_thread::yield();
        if (Clock::now() < deadline_) return;
        ADD_FAILURE() << "a window's call hangs";
        std::abort();
    }

    Cluster& cluster_;
    Node& node_;
    const Time deadline_ = Clock::now() + 200s;
};

struct WindowCluster {
    explicit WindowCluster(const Layout& layout = {}, bool dynamic = false) : cluster(layout) {
        for (unsigned rank = 0; rank < cluster.size(); ++rank)
            ranks.emplace_back(cluster, rank, dynamic);
        if (dynamic) return;
        std::vector<window::Descriptor> all;
        for (const WindowRank& each : ranks) all.push_back(each.window->descriptor());
        for (WindowRank& each : ranks) each.window->describe_all(all);
    }

    WindowRank& operator[](unsigned rank) { return ranks[rank]; }

    void restart_counts() {
        cluster.run_for(5ms);
        for (WindowRank& each : ranks) each.messages = 0;
    }

    Cluster cluster;
    std::deque<WindowRank> ranks;
};

}  // namespace openib::engine_test
