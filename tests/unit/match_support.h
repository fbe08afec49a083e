// Two protocols joined by endpoints in memory, which move only when the test says so.
#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <random>

#include "btl_openib/match/protocol.h"
#include "tests/unit/fabric_support.h"

namespace openib::match::test {

using fabric_test::holds;
using fabric_test::pick;

inline Bytes pattern(size_t size, uint32_t seed) {
    std::minstd_rand random(seed + 1);
    Bytes bytes(size);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    return bytes;
}

// A request with its buffer. One that is `packed` moves in whole elements, like a datatype.
template <class Base>
struct Operation : Base {
    static constexpr size_t kElement = 12;

    Operation(Bytes initial, bool packed) : Base(), bytes(std::move(initial)) {
        this->data = {packed ? nullptr : bytes.data(), bytes.size(), packed ? this : nullptr};
    }

    Bytes bytes;
    size_t position = 0;
    bool over = false;
};
using TestSend = Operation<Send>;
using TestReceive = Operation<Receive>;

inline constexpr Packer kPacker = {
    [](void* layout, std::byte* to, size_t size) {
        auto& send = *static_cast<TestSend*>(layout);
        if (send.position + size < send.bytes.size()) size -= size % TestSend::kElement;
        std::memcpy(to, &send.bytes.at(send.position), size);
        send.position += size;
        return size;
    },
    [](void* layout, const std::byte* from, size_t size) {
        auto& receive = *static_cast<TestReceive*>(layout);
        for (size_t at = 0; at < size; ++at) receive.bytes.at(receive.position++) = from[at];
    },
};

class TestEndpoint final : public Endpoint {
public:
    static constexpr size_t kEagerLimit = 256;
    static constexpr size_t kFragment = 128;

    explicit TestEndpoint(Protocol& protocol)
        : Endpoint(protocol.initial_credit(), kEagerLimit, kFragment), protocol_(protocol) {}

    ProcessName process() const override { return {}; }

    Sent send(Opcode opcode, ByteView header, const Payload* payload, size_t size,
              Completion* local_completion) override {
        if (lost) return Sent::kLost;
        Bytes bytes(header.begin(), header.end());
        bytes.resize(header.size() + size);
        bytes.resize(header.size() +
                     (payload ? payload->take(bytes.data() + header.size(), size) : 0));
        outbox.emplace_back(opcode, std::move(bytes));
        ++sent[opcode];
        if (!holds_back || !local_completion) return Sent::kDone;
        local_completions.push_back(local_completion);
        return Sent::kHeldBack;
    }

    bool try_send(const Origin& /*origin*/, int32_t /*tag*/, ByteView /*data*/) override {
        return false;
    }

    void wake() override { ++wakes; }
    void wake_soon() override { ++late_wakes; }

    bool expose(const std::byte* bytes, size_t size, Key& /*key*/, void*& handle) override {
        run_other_thread();
        if (exposed.size() >= most_exposed) return false;
        handle = &exposed.emplace_back(bytes, size);
        return true;
    }

    void withdraw(void* handle) override {
        run_other_thread();
        EXPECT_EQ(exposed.remove_if([&](const ByteView& view) { return &view == handle; }), 1U);
    }

    ReadStatus read(Read& read) override {
        if (read_status == ReadStatus::kStarted) reads.push_back(&read);
        if (read_status == ReadStatus::kDone) copy(read);
        const ReadStatus status = read_status;
        run_other_thread();
        return status;
    }

    void end_read(Read& read) override { copy(read); }

    std::function<void()> meanwhile;  // what another thread does during a slow call
    TestEndpoint* other = nullptr;
    bool lost = false;
    bool holds_back = false;
    size_t most_exposed = SIZE_MAX;
    ReadStatus read_status = ReadStatus::kStarted;

    std::deque<std::pair<Opcode, Bytes>> outbox;
    std::map<Opcode, size_t> sent;
    unsigned wakes = 0;
    unsigned late_wakes = 0;
    std::list<ByteView> exposed;
    std::vector<Read*> reads;
    std::vector<Completion*> local_completions;

private:
    // Never returns if the caller holds the matching lock.
    void run_other_thread() const {
        protocol_.guard();
        if (meanwhile) meanwhile();
    }

    void copy(const Read& read) const {
        const auto* from = reinterpret_cast<const std::byte*>(read.remote_address);
        const auto covers = [&](ByteView view) {
            return from >= view.data() && from + read.size <= view.data() + view.size();
        };
        ASSERT_TRUE(std::ranges::any_of(other->exposed, covers)) << "read of unexposed memory";
        std::memcpy(read.local, from, read.size);
    }

    Protocol& protocol_;
};

struct Process {
    explicit Process(const Protocol::Limits& limits) : protocol(limits, kPacker, threaded) {}

    // The protocol, with its lock held to the end of the expression.
    struct Locked {
        std::unique_lock<SpinLock> guard;
        Protocol* protocol;
        Protocol* operator->() const { return protocol; }
    };
    Locked locked() { return {protocol.guard(), &protocol}; }

    TestSend& send(Envelope envelope, Bytes bytes, bool synchronous = false, bool packed = false) {
        TestSend& send = sends.emplace_back(std::move(bytes), packed);
        if (locked()->send(endpoint, envelope, send, synchronous)) send.over = true;
        return send;
    }

    TestReceive& prepare(Envelope wanted, size_t size, bool packed = false) {
        TestReceive& receive = receives.emplace_back(Bytes(size), packed);
        receive.envelope = wanted;
        return receive;
    }

    TestReceive& receive(Envelope wanted, size_t size, bool packed = false) {
        TestReceive& receive = prepare(wanted, size, packed);
        locked()->receive(receive);
        collect();
        return receive;
    }

    bool deliver(Opcode opcode, ByteView bytes) {
        const bool accepted = locked()->deliver(endpoint, static_cast<uint8_t>(opcode), bytes);
        collect();
        return accepted;
    }

    // Each gives false if there was nothing to do.
    bool take_message() {
        auto& inbox = endpoint.other->outbox;
        if (inbox.empty()) return false;
        const auto [opcode, bytes] = std::move(inbox.front());
        inbox.pop_front();
        EXPECT_TRUE(deliver(opcode, bytes));
        return true;
    }
    template <class Event>
    bool run_one(std::vector<Event*>& events, size_t choice = 0) {
        if (events.empty()) return false;
        const auto place = events.begin() + static_cast<ptrdiff_t>(choice % events.size());
        Event* event = *place;
        events.erase(place);
        event->run(*event);
        collect();
        return true;
    }
    bool step() {
        return take_message() || run_one(endpoint.reads) || run_one(endpoint.local_completions);
    }

    void collect() {
        while (Request* request = protocol.take_finished()) {
            bool& over = request->is_receive ? static_cast<TestReceive*>(request)->over
                                             : static_cast<TestSend*>(request)->over;
            EXPECT_FALSE(std::exchange(over, true)) << "finished twice";
        }
    }

    const bool threaded = true;
    Protocol protocol;
    TestEndpoint endpoint{protocol};
    std::deque<TestSend> sends;
    std::deque<TestReceive> receives;
};

inline constexpr Protocol::Limits kSmallLimits{.unexpected_bytes = 0, .extents = {512, 1024}};

struct Pair {
    explicit Pair(const Protocol::Limits& limits = kSmallLimits) : a(limits), b(limits) {
        a.endpoint.other = &b.endpoint;
        b.endpoint.other = &a.endpoint;
    }

    void settle() {
        while (a.step() || b.step()) continue;
    }

    Process a;
    Process b;
};

}  // namespace openib::match::test
