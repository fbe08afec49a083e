#include "contrib/bench/perftest/counted_window.h"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "contrib/bench/perftest/counted.h"
#include "contrib/bench/perftest/exposed.h"
#include "contrib/bench/perftest/turn.h"

namespace {
thread_local const std::function<void()>* instead_of_yielding = nullptr;
}

extern "C" [[gnu::noinline]] void uncounted_calls(const std::function<void()>& calls) {
    calls();
    asm volatile("nop");  // unlike counted_calls, with which the compiler would merge it
}

// Takes the place of the C library's. With mpi_yield_when_idle, Open MPI calls it in every wait.
extern "C" [[gnu::visibility("default")]] int sched_yield() noexcept {
    if (!instead_of_yielding) return static_cast<int>(syscall(SYS_sched_yield));
    uncounted_calls(*instead_of_yielding);
    return 0;
}

namespace openib::perftest {
namespace {

constexpr int kWarmUpOperations = 300;
constexpr int kOperations = 2000;

enum Part { kIdlePart, kPutPart, kGetPart, kFetchPart, kPartCount };

class WindowExchange {
public:
    explicit WindowExchange(const Partner& partner)
        : partner_(partner), exposed_(partner, sizeof value_), turn_(partner) {
        MPI_Win_lock_all(0, exposed_.window);
        // Setting up a fast path may take both ranks inside MPI at once.
        for (int i = 0; i < kWarmUpOperations; ++i) {
            meet(partner);
            exposed_.get();
            exposed_.flush();
        }
        meet(partner);
    }
    WindowExchange(const WindowExchange&) = delete;
    WindowExchange& operator=(const WindowExchange&) = delete;
    ~WindowExchange() { MPI_Win_unlock_all(exposed_.window); }

    // Returns the target's turns.
    int run(Part part) {
        turns_ = 0;
        partner_.i_lead ? lead(part) : follow(part);
        return turns_;
    }

private:
    void lead(Part part) {
        for (int i = 0; i < kOperations; ++i) {
            exposed_.local.stamp(0, part == kPutPart ? ++value_ : ~value_);
            count([&] {
                if (part == kPutPart) exposed_.put();
                if (part == kGetPart) exposed_.get();
                if (part == kFetchPart) exposed_.fetch_and_increment();
            });
            lend_turn_();
            if (part == kIdlePart) continue;
            count([&] { exposed_.flush(); });
            exposed_.local.check_stamp(0, part == kFetchPart ? value_++ : value_);
        }
        ++turn_.mine().finished;
        turn_.pass();
        turn_.await();
    }

    void follow(Part part) {
        for (turn_.await(); turn_.theirs().finished == part; turn_.await()) {
            int found = 0;
            counted_calls(
                [&] { MPI_Iprobe(partner_.rank, 1, partner_.comm, &found, MPI_STATUS_IGNORE); });
            turn_.pass();
        }
        turn_.pass();
    }

    void count(const std::function<void()>& calls) const {
        instead_of_yielding = &lend_turn_;
        counted_calls(calls);
        instead_of_yielding = nullptr;
    }

    const Partner& partner_;
    uint64_t value_ = 0;
    Exposed exposed_;
    Turn turn_;
    int turns_ = 0;
    const std::function<void()> lend_turn_ = [this] {
        ++turns_;
        turn_.pass();
        turn_.await();
    };
};

}  // namespace

CountedWindowWork run_counted_window(const Partner& partner) {
    CountedWindowWork work{kOperations, {}};
    WindowExchange exchange(partner);
    for (int part = 0; part < kPartCount; ++part) {
        work.turns[part] = exchange.run(static_cast<Part>(part));
        end_counted_part();
    }
    return work;
}

}  // namespace openib::perftest
