#include "contrib/bench/perftest/counted_window.h"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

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

enum Part { kIdlePart, kPutPart, kGetPart, kFetchPart, kLatePutPart, kLateGetPart, kPartCount };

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

    void run(Part part, CountedWindowWork& work) {
        turns_ = yields_ = 0;
        partner_.i_lead ? lead(part) : follow(part);
        work.turns[part] = turns_;
        work.yields[part] = yields_;
    }

private:
    void lead(Part part) {
        const bool puts = part == kPutPart || part == kLatePutPart;
        const bool gets = part == kGetPart || part == kLateGetPart;
        for (int i = 0; i < kOperations; ++i) {
            ignores_yield_ = false;
            exposed_.local.stamp(0, puts ? ++value_ : ~value_);
            count([&] {
                if (puts) exposed_.put();
                if (gets) exposed_.get();
                if (part == kFetchPart) exposed_.fetch_and_increment();
            });
            lend_turn();
            if (part == kIdlePart) continue;
            ignores_yield_ = part >= kLatePutPart;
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
        instead_of_yielding = &on_yield_;
        counted_calls(calls);
        instead_of_yielding = nullptr;
    }

    void lend_turn() {
        ++turns_;
        turn_.pass();
        turn_.await();
    }

    const Partner& partner_;
    uint64_t value_ = 0;
    Exposed exposed_;
    Turn turn_;
    int turns_ = 0;
    int yields_ = 0;
    bool ignores_yield_ = false;
    const std::function<void()> on_yield_ = [this] {
        ++yields_;
        if (!std::exchange(ignores_yield_, false)) lend_turn();
    };
};

}  // namespace

CountedWindowWork run_counted_window(const Partner& partner) {
    CountedWindowWork work{kOperations, {}, {}};
    WindowExchange exchange(partner);
    for (int part = 0; part < kPartCount; ++part) {
        exchange.run(static_cast<Part>(part), work);
        end_counted_part();
    }
    return work;
}

}  // namespace openib::perftest
