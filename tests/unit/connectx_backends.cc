// The direct back end beside libmlx5, on the ConnectX model.
#include <xxhash.h>

#include <random>

#include "btl_openib/base/report_list.h"
#include "btl_openib/fabric/backend_choice.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

class Backends : public testing::Test {
protected:
    Backends() { open(""); }
    ~Backends() override {
        softhca_clear_faults();
        softhca_load_profile(nullptr);
    }

    void open(const std::string& keys) {
        fabric_ = {};
        softhca_use_fabric(nullptr);
        ASSERT_EQ(softhca_load_profile(("version = 1\n[device soft0]\n" + keys).c_str()), 0);
        ReportList warnings;
        fabric_ = open_fabric({}, warnings);
    }
    const Port& port() const { return fabric_.ports.at(0); }

private:
    Fabric fabric_;
};

// Registered once, so that all back ends name the same addresses and keys.
struct Arena {
    static constexpr uint32_t kPlaces = 32;
    static constexpr uint32_t kPlace = 512;

    explicit Arena(const Device& device)
        : region(ibv_reg_mr(device.domain.get(), bytes.data(), bytes.size(),
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) {}

    Segment source(uint32_t place, uint32_t size) const {
        return {&bytes[place * kPlace], size, region->lkey};
    }
    Segment target(uint32_t place, uint32_t size) const { return source(kPlaces + place, size); }
    RemoteAddress remote(Segment segment) const {
        return {reinterpret_cast<uintptr_t>(segment.address), region->rkey};
    }

    Bytes bytes = Bytes(size_t{2} * kPlaces * kPlace);
    RegionHandle region;
};

enum class Shape { kOwnReceives, kSharedReceives, kDatagrams };

struct Queues {
    static constexpr uint32_t kDepth = 2 * Arena::kPlaces;

    Queues(const Port& port, Backend backend, Shape shape)
        : route(loopback_route(port, {})),
          type(shape == Shape::kDatagrams ? IBV_QPT_UD : IBV_QPT_RC),
          driver(*port.device, backend, lock),
          completions(driver, CqHandle(driver.create_cq(4 * kDepth - 1, nullptr, 0))) {
        if (shape == Shape::kSharedReceives)
            shared.emplace(driver, SrqHandle(driver.create_srq(kDepth)));
        renew();
    }

    void renew() {
        loopback.emplace(driver, completions, shared ? &*shared : nullptr, type, route, kDepth);
    }

    // In the order of their ids. The model holds a send back until it has fetched the receive.
    std::vector<ibv_wc> drain(uint64_t awaited = 0) {
        std::vector<ibv_wc> all;
        std::array<ibv_wc, 5> batch{};
        const Time deadline = Clock::now() + 10s;
        for (bool last_round = false; !last_round;) {
            last_round = awaited == 0 || std::ranges::count(all, awaited, &ibv_wc::wr_id) != 0 ||
                         Clock::now() > deadline;
            softhca_settle();
            for (int count = 0; (count = completions.poll(batch.data(), batch.size())) > 0;)
                all.insert(all.end(), batch.begin(), batch.begin() + count);
        }
        std::ranges::sort(all, {}, &ibv_wc::wr_id);
        return all;
    }

    const LoopbackRoute route;
    const ibv_qp_type type;
    DataLock lock;
    Driver driver;
    CompletionQueue completions;
    std::optional<ReceiveQueue> shared;
    std::optional<Loopback> loopback;
};

// Plays a seeded series of requests, and notes all that the adapter or the program could see.
class Recording {
public:
    struct Note {
        const char* what;
        uint64_t request;
        Bytes seen;
    };

    Recording(const Port& port, Arena& arena, Backend backend, Shape shape, uint64_t seed)
        : queues_(port, backend, shape), arena_(arena), random_(seed) {
        mlx5dv_obj objects{};
        objects.qp = {queues_.loopback->queues.qp(), &memory_};
        objects.ah = {queues_.loopback->self().handle, &address_};
        EXPECT_EQ(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | (objects.ah.in ? MLX5DV_OBJ_AH : 0)),
                  0);
        std::ranges::copy(sample(seed, arena.bytes.size()), arena.bytes.begin());
    }

    // With `faults`, some bursts hold a request that fails.
    void play(unsigned bursts, bool faults) {
        for (; bursts != 0; --bursts) {
            const uint32_t count = 1 + below(Arena::kPlaces);
            // A shared queue would keep the receives of the sends that are flushed after it.
            const uint32_t faulty = !faults || below(8) != 0 ? count
                                    : queues_.shared         ? count - 1
                                                             : below(count);
            for (uint32_t place = 0; place < count; ++place)
                post(place, place + 1 == count, place == faulty);
            note_completions();
            if (faulty != count) start_again();
        }
    }

    std::vector<Note> notes;
    std::map<ibv_wc_status, unsigned> statuses;
    uint64_t blocks = 0;

private:
    static constexpr std::byte kUntouched{0xee};

    uint32_t below(uint32_t limit) { return random_() % limit; }

    void note(const char* what, ByteView seen) {
        notes.push_back({what, last_id_, {seen.begin(), seen.end()}});
    }

    void post_receive(Segment room) {
        const uint32_t place = be32toh(memory_.dbrec[MLX5_RCV_DBR]);
        ASSERT_EQ(queues_.loopback->receives.post({last_id_ << 1, room}), 0);
        if (queues_.shared) return;
        const size_t offset = size_t{place % memory_.rq.wqe_cnt} * memory_.rq.stride;
        note("receive entry",
             {static_cast<std::byte*>(memory_.rq.buf) + offset, memory_.rq.stride});
        note("receive record", bytes_of(memory_.dbrec[MLX5_RCV_DBR]));
    }

    void post(uint32_t place, bool signal, bool faulty) {
        const uint32_t first = be32toh(memory_.dbrec[MLX5_SND_DBR]);
        std::ranges::fill(doorbell(), kUntouched);
        const unsigned flags = signal || below(3) == 0 ? IBV_SEND_SIGNALED : 0;
        ASSERT_EQ(request(place, {++last_id_ << 1 | 1, flags}, faulty), 0);
        note_entry(first);
    }

    int request(uint32_t place, RequestTag tag, bool faulty) {
        SendQueue& sends = queues_.loopback->sends;
        const uint32_t size = 1 + below(std::array{40U, 256U, Arena::kPlace - 40}[below(3)]);
        Segment source = arena_.source(place, size);
        const Segment target = arena_.target(place, size);
        const Segment word = arena_.target(place, sizeof(uint64_t));
        const auto remote = [&](Segment segment) {
            RemoteAddress address = arena_.remote(segment);
            address.key ^= faulty ? 0x550000 : 0;
            return address;
        };
        if (queues_.type == IBV_QPT_UD) {
            post_receive(arena_.target(place, Arena::kPlace));
            tag.flags |= below(2) * IBV_SEND_SOLICITED;
            return sends.send_datagram(source, queues_.loopback->self(), tag);
        }
        switch (below(7)) {
            case 0:
                return sends.read(target, remote(source), tag);
            case 1:
                return sends.fetch_add(arena_.source(place, word.size), remote(word), random_(),
                                       tag);
            case 2: {
                const uint64_t compare =
                    below(2) ? random_()
                             : *read_plain<uint64_t>(ByteView(
                                   static_cast<const std::byte*>(word.address), word.size));
                return sends.compare_swap(arena_.source(place, word.size), remote(word), compare,
                                          random_(), tag);
            }
            case 3:
                if (tag.flags == 0) {
                    sends.prepare_writes(source.key, remote(target).key, tag.id);
                    return sends.write_prepared(source.address, size, remote(target).address);
                }
                [[fallthrough]];
            case 4:
                if (faulty && !sends.fits_inline(size)) source.key ^= 0x550000;
                return sends.write(source, remote(target), tag);
            default:
                source.size = faulty ? size + 1 : size - 1;
                post_receive(target);
                tag.flags |= below(2) * IBV_SEND_SOLICITED;
                return sends.send(source, tag);
        }
    }

    std::span<std::byte> doorbell() const {
        return {static_cast<std::byte*>(memory_.bf.reg), size_t{2} * memory_.bf.size};
    }

    void note_entry(uint32_t first) {
        note("send record", bytes_of(memory_.dbrec[MLX5_SND_DBR]));
        const auto count = static_cast<uint16_t>(be32toh(memory_.dbrec[MLX5_SND_DBR]) - first);
        blocks += count;
        Bytes entry;
        for (uint32_t block = first; block != first + count; ++block) {
            const auto* start =
                static_cast<std::byte*>(memory_.sq.buf) + block % memory_.sq.wqe_cnt * mlx5::kBlock;
            entry.insert(entry.end(), start, start + mlx5::kBlock);
        }

        // A register that was used before can start with either half.
        const bool second_half = doorbell()[0] == kUntouched;
        if (!starts_in_second_half_) starts_in_second_half_ = second_half;
        const auto half = doorbell().subspan(second_half ? memory_.bf.size : 0, memory_.bf.size);
        const bool whole = half[8] != kUntouched;
        Bytes expected(doorbell().size(), kUntouched);
        std::copy_n(entry.begin(), whole ? std::min(entry.size(), half.size()) : 8,
                    expected.begin() + (half.data() - doorbell().data()));
        EXPECT_TRUE(std::ranges::equal(doorbell(), expected))
            << "the register does not hold the entry " << last_id_;
        note("doorbell",
             bytes_of(std::array<uint8_t, 2>{whole, second_half != *starts_in_second_half_}));

        note("send entry", meaningful_part(entry));
    }

    // Without the queue pair's number, the UDP port that each RoCE address handle draws, and what
    // libmlx5 leaves as the last lap had it.
    ByteView meaningful_part(Bytes& entry) const {
        auto* words = reinterpret_cast<uint32_t*>(entry.data());
        const uint32_t qpn = queues_.loopback->queues.qp()->qp_num;
        const uint8_t opcode = be32toh(words[0]);
        const size_t size = (be32toh(words[1]) & 0x3f) * mlx5::kSegment;
        words[1] ^= htobe32(qpn << 8);
        if (queues_.driver.backend == Backend::kExtended) words[3] = 0;  // immediate data
        if (queues_.type == IBV_QPT_UD) {
            words[6] ^= htobe32(qpn);
            reinterpret_cast<mlx5_wqe_av*>(words + 4)->rlid ^= address_.av->rlid;
        }
        if (opcode == MLX5_OPCODE_ATOMIC_FA) {
            words[10] = words[11] = 0;
        } else if (opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_RDMA_WRITE) {
            const size_t head = queues_.type == IBV_QPT_UD   ? 64
                                : opcode == MLX5_OPCODE_SEND ? 16
                                                             : 32;
            const uint32_t length = size > head ? be32toh(words[head / 4]) : 0;
            if (length & MLX5_INLINE_SEG)
                return {entry.data(), head + 4 + (length & ~MLX5_INLINE_SEG)};
        }
        return {entry.data(), size};
    }

    void note_completions() {
        const uint32_t qpn = queues_.loopback->queues.qp()->qp_num;
        for (const ibv_wc& done : queues_.drain(last_id_ << 1 | 1)) {
            ++statuses[done.status];
            const bool failed = done.status != IBV_WC_SUCCESS;
            const bool received = !failed && done.wr_id % 2 == 0;
            const uint64_t detail = failed ? done.vendor_err : received ? done.byte_len : 0;
            const bool from_self = received && queues_.type == IBV_QPT_UD && done.src_qp == qpn;
            note("completion", bytes_of(std::array<uint64_t, 5>{
                                   done.wr_id, done.status, done.qp_num ^ qpn, detail, from_self}));
        }
        note("memory", bytes_of(XXH3_64bits(arena_.bytes.data(), arena_.bytes.size())));
    }

    void start_again() {
        Loopback& loopback = *queues_.loopback;
        loopback.queues.reset();
        loopback.sends.on_reset();
        loopback.connect();
    }

    Queues queues_;
    Arena& arena_;
    std::mt19937_64 random_;
    mlx5dv_qp memory_{};
    mlx5dv_ah address_{};
    uint64_t last_id_ = 0;
    std::optional<bool> starts_in_second_half_;
};

void expect_same(const Recording& direct, const Recording& reference) {
    for (size_t at = 0; at < std::min(direct.notes.size(), reference.notes.size()); ++at) {
        const Recording::Note& ours = direct.notes[at];
        ASSERT_STREQ(ours.what, reference.notes[at].what) << "at request " << ours.request;
        ASSERT_EQ(ours.seen, reference.notes[at].seen)
            << ours.what << " of request " << ours.request;
    }
    EXPECT_EQ(direct.notes.size(), reference.notes.size());
}

TEST_F(Backends, DirectQueuesHoldWhatLibmlx5WouldWriteAndGiveWhatItWouldRead) {
    std::map<ibv_wc_status, unsigned> statuses;
    for (const uint64_t seed : seeds("OPENIB_BACKEND_SEEDS", 2)) {
        open(seed % 2 == 0 ? kRoce : "");
        Arena arena(*port().device);
        for (const Shape shape : {Shape::kOwnReceives, Shape::kSharedReceives, Shape::kDatagrams}) {
            SCOPED_TRACE(
                fmt::format("OPENIB_BACKEND_SEEDS={}, shape {}", seed, static_cast<int>(shape)));
            const auto record = [&](Backend backend) {
                auto recording = std::make_unique<Recording>(port(), arena, backend, shape, seed);
                recording->play(60, false);
                recording->play(120, true);
                return recording;
            };
            const auto direct = record(Backend::kDirect);
            expect_same(*direct, *record(Backend::kClassic));
            expect_same(*direct, *record(Backend::kExtended));
            statuses.insert(direct->statuses.begin(), direct->statuses.end());
        }
    }
    for (const ibv_wc_status status :
         {IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_LEN_ERR})
        EXPECT_TRUE(statuses.contains(status)) << ibv_wc_status_str(status);
}

TEST_F(Backends, TheyAgreeAcrossTheWrapOfTheSixteenBitCounter) {
    Arena arena(*port().device);
    Recording direct(port(), arena, Backend::kDirect, Shape::kSharedReceives, 7);
    unsigned bursts = 0;
    for (; direct.blocks < 0x10400; ++bursts) direct.play(1, false);
    Recording reference(port(), arena, Backend::kClassic, Shape::kSharedReceives, 7);
    reference.play(bursts, false);
    expect_same(direct, reference);
}

TEST_F(Backends, AQueuePairThatHasGoneLeavesOnlyItsSharedReceives) {
    const Arena arena(*port().device);
    for (const Shape shape : {Shape::kOwnReceives, Shape::kSharedReceives}) {
        Queues queues(port(), Backend::kDirect, shape);
        for (uint64_t round = 1; round < uint64_t{3} * Queues::kDepth; ++round) {
            ASSERT_EQ(queues.loopback->receives.post({2 * round, arena.target(0, 64)}), 0);
            ASSERT_EQ(queues.loopback->sends.send(arena.source(0, 8), {1, IBV_SEND_SIGNALED}), 0);
            softhca_settle();
            queues.renew();
            const std::vector<ibv_wc> left = queues.drain();
            ASSERT_EQ(left.size(), shape == Shape::kSharedReceives);
            if (left.empty()) continue;
            EXPECT_EQ(left[0].wr_id, 2 * round);
            EXPECT_EQ(left[0].qp_num, 0U);
        }
    }
}

// libmlx5 reads the variable whenever anyone opens a device. Without locks, it aborts when a second
// thread enters a completion queue.
TEST_F(Backends, QueuesKeepTheirLocksUnderMlx5SingleThreaded) {
    setenv("MLX5_SINGLE_THREADED", "1", 1);
    open("");
    const Arena arena(*port().device);
    const ContextHandle of_another_library(ibv_open_device(port().device->context->device));
    Queues queues(port(), Backend::kExtended, Shape::kSharedReceives);
    EXPECT_STREQ(getenv("MLX5_SINGLE_THREADED"), "1");
    unsetenv("MLX5_SINGLE_THREADED");

    auto doomed = std::make_unique<Loopback>(queues.driver, queues.completions, &*queues.shared,
                                             IBV_QPT_RC, queues.route);
    ASSERT_EQ(queues.loopback->sends.write(arena.source(0, 8), arena.remote(arena.target(0, 8)),
                                           {1, IBV_SEND_SIGNALED}),
              0);
    auto* polled = reinterpret_cast<ibv_cq_ex*>(queues.completions.handle());
    ibv_poll_cq_attr none{};
    while (ibv_start_poll(polled, &none) == ENOENT) softhca_settle();
    const int64_t before = device_counter("live_qps");
    const std::jthread helper([&] { doomed.reset(); });
    // libmlx5 turns to the completion queue as soon as the adapter has destroyed the queue pair.
    while (device_counter("live_qps") == before) std::this_thread::yield();
    std::this_thread::sleep_for(50ms);
    ibv_end_poll(polled);
}

TEST_F(Backends, TheFastestThatIsAllowedIsChosen) {
    for (const char* keys : {"", kRoce, kRcOnly}) {
        open(keys);
        for (const Backend allowed : {Backend::kClassic, Backend::kExtended, Backend::kDirect}) {
            QueuePairConfig config;
            config.fastest_backend = allowed;
            const BackendChoice choice = choose_backend(port(), config);
            EXPECT_EQ(choice.backend, allowed) << keys;
            EXPECT_EQ(choice.failures, std::vector<std::string>{});
        }
    }
}

TEST_F(Backends, OneThatFailsItsSelfTestGivesWayToTheNext) {
    ASSERT_EQ(softhca_arm_faults("fail_post op=atomic"), 0);
    const BackendChoice choice = choose_backend(port(), {});
    EXPECT_EQ(choice.backend, Backend::kExtended);
    EXPECT_EQ(choice.failures,
              std::vector<std::string>{"The direct back end failed its self-test on soft0:1: an "
                                       "atomic failed: local QP operation error."});

    ASSERT_EQ(softhca_arm_faults("fail_post count=2"), 0);
    EXPECT_EQ(choose_backend(port(), {}).backend, Backend::kClassic);
    EXPECT_EQ(device_counter("live_qps") + device_counter("live_cqs") + device_counter("live_mrs"),
              0);
}

}  // namespace
}  // namespace openib::engine_test
