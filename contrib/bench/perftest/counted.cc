#include "contrib/bench/perftest/counted.h"

#include <algorithm>
#include <array>
#include <functional>

#include "contrib/bench/perftest/payload.h"
#include "contrib/bench/perftest/turn.h"
#include "contrib/bench/perftest/two_sided.h"

// The empty assembly keeps the compiler from making a jump of the call, or nothing of the function.
extern "C" [[gnu::noinline]] void counted_calls(const std::function<void()>& calls) {
    calls();
    asm volatile("");
}

extern "C" [[gnu::noinline]] void end_counted_part() { asm volatile(""); }

namespace openib::perftest {
namespace {

constexpr Quantity kCountedBlocking{"counted-blocking", "Sent by MPI_Send", "bytes", "messages"};
constexpr Quantity kCountedWildcard{"counted-wildcard", "Received from any source", "bytes",
                                    "messages"};
constexpr Quantity kCountedPersistent{"counted-persistent", "Sent by MPI_Start", "bytes",
                                      "messages"};
constexpr Quantity kCountedStream{"counted-stream", "Sent by MPI_Isend", "bytes", "messages"};
constexpr Quantity kCountedStalls{"counted-stalls", "Waits for the other rank", "bytes", "turns"};

constexpr int kCountedTag = 1;
constexpr int kWarmUpMessages = 256;
constexpr int kMessages = 1024;
constexpr int kWarmUpWindows = kWarmUpMessages / kWindow;
constexpr int kWindows = (kMessages + kWindow - 1) / kWindow;

// The leader sends and the other rank receives. The leader has the turn between the parts.
class Exchange {
public:
    Exchange(const Partner& partner, Turn& turn, size_t size)
        : partner_(partner), turn_(turn), payload_(size, kWindow, partner.world_rank) {}

    void run_blocking(int source, int tag) {
        void* const buffer = payload_.message(0);
        run_one_by_one(
            [&] {
                MPI_Send(buffer, payload_.size(), MPI_BYTE, partner_.rank, kCountedTag,
                         partner_.comm);
            },
            [&] {
                MPI_Recv(buffer, payload_.size(), MPI_BYTE, source, tag, partner_.comm,
                         MPI_STATUS_IGNORE);
            });
    }

    void run_persistent() {
        MPI_Request& request = requests_[0];
        const auto make = [&](auto init) {
            init(payload_.message(0), payload_.size(), MPI_BYTE, partner_.rank, kCountedTag,
                 partner_.comm, &request);
        };
        partner_.i_lead ? make(MPI_Send_init) : make(MPI_Recv_init);
        const auto start_and_wait = [&] {
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        };
        run_one_by_one(start_and_wait, start_and_wait);
        MPI_Request_free(&request);
    }

    void run_stream() {
        if (!partner_.i_lead) turn_.await();
        for (; std::min(turn_.mine().finished, turn_.theirs().finished) < kAllWindows;
             turn_.await()) {
            partner_.i_lead ? take_senders_turn() : take_receivers_turn();
            turn_.pass();
        }
        turn_.pass();
    }

    int stalls() const { return stalls_; }

private:
    static constexpr int kAllWindows = kWarmUpWindows + kWindows;

    void call(const std::function<void()>& calls) const {
        counting_ ? counted_calls(calls) : calls();
    }

    void run_one_by_one(const std::function<void()>& send, const std::function<void()>& receive) {
        for (int i = -kWarmUpMessages; i < kMessages; ++i) {
            counting_ = i >= 0;
            if (partner_.i_lead) {
                payload_.stamp(0, ++serial_);
                call(send);
                turn_.pass();
                turn_.await();
            } else {
                turn_.await();
                call(receive);
                payload_.check_stamp(0, ++serial_);
                turn_.pass();
            }
        }
    }

    void take_senders_turn() {
        if (turn_.theirs().started > turn_.mine().started) {
            for (int i = 0; i < kWindow; ++i) payload_.stamp(i, ++serial_);
            start_window(MPI_Isend);
        }
        make_progress();
    }

    void take_receivers_turn() {
        if (make_progress()) {
            for (int i = 0; i < kWindow; ++i) payload_.check_stamp(i, ++serial_);
        }
        const int started = turn_.mine().started;
        if (turn_.mine().finished == started && turn_.theirs().finished == started &&
            started < kAllWindows) {
            start_window(MPI_Irecv);
        }
    }

    template <typename Start>
    void start_window(Start start) {
        counting_ = turn_.mine().started++ >= kWarmUpWindows;
        call([&] {
            for (int i = 0; i < kWindow; ++i) {
                start(payload_.message(i), payload_.size(), MPI_BYTE, partner_.rank, kCountedTag,
                      partner_.comm, &requests_[i]);
            }
        });
    }

    // Returns true on finishing a window. MPI_Waitall alone would spin for ever in a transport
    // that needs the other rank's help with a window, such as credits.
    bool make_progress() {
        const bool in_window = turn_.mine().started > turn_.mine().finished;
        int done = 0;
        call([&] {
            if (!in_window) {
                MPI_Iprobe(partner_.rank, kCountedTag, partner_.comm, &done, MPI_STATUS_IGNORE);
                return;
            }
            for (int polls = 0; done == 0 && polls <= kWindow; ++polls) {
                MPI_Request_get_status(requests_.back(), &done, MPI_STATUS_IGNORE);
            }
            if (done != 0) MPI_Waitall(kWindow, requests_.data(), MPI_STATUSES_IGNORE);
        });
        if (in_window && done == 0 && counting_) ++stalls_;
        if (!in_window || done == 0) return false;
        ++turn_.mine().finished;
        return true;
    }

    Partner partner_;
    Turn& turn_;
    Payload payload_;
    std::array<MPI_Request, kWindow> requests_{};
    uint64_t serial_ = 0;
    bool counting_ = false;
    int stalls_ = 0;
};

}  // namespace

void run_counted(const Partner& partner, std::span<const size_t> sizes, const Record& record) {
    Turn turn(partner);
    // Setting up a fast path may take both ranks inside MPI at once.
    for (int i = 0; i < kWindow; ++i) meet(partner);
    const auto end_part = [&](const Quantity& quantity, size_t size, int messages) {
        end_counted_part();
        record({&quantity, size, double(messages)});
    };
    for (const size_t size : sizes) {
        Exchange(partner, turn, size).run_blocking(partner.rank, kCountedTag);
        end_part(kCountedBlocking, size, kMessages);
    }
    Exchange exchange(partner, turn, sizes.front());
    exchange.run_blocking(MPI_ANY_SOURCE, MPI_ANY_TAG);
    end_part(kCountedWildcard, sizes.front(), kMessages);
    exchange.run_persistent();
    end_part(kCountedPersistent, sizes.front(), kMessages);
    exchange.run_stream();
    end_part(kCountedStream, sizes.front(), kWindows * kWindow);
    int stalls = exchange.stalls();
    MPI_Allreduce(MPI_IN_PLACE, &stalls, 1, MPI_INT, MPI_SUM, partner.comm);
    record({&kCountedStalls, sizes.front(), double(stalls)});
}

}  // namespace openib::perftest
