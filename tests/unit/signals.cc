// Which signals our threads take, and that our own files raise none.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>

#include "btl_openib/base/signals.h"
#include "btl_openib/health/journal.h"
#include "btl_openib/status/board.h"

namespace openib {
namespace {

bool is_blocked(int number) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    return sigismember(&blocked, number) != 0;
}

TEST(Signals, ANewThreadTakesOnlyItsOwnFaults) {
    {
        const MaskForNewThread mask;
        std::thread([] {
            for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
                EXPECT_FALSE(is_blocked(fault)) << fault;
            for (const int other : {SIGINT, SIGALRM, SIGPROF, SIGPIPE, SIGXFSZ})
                EXPECT_TRUE(is_blocked(other)) << other;
        }).join();
    }
    EXPECT_FALSE(is_blocked(SIGINT));
}

// SIGXFSZ would end the test.
TEST(Signals, OurFilesMeetAFileSizeLimitQuietly) {
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit none{0, before.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &none), 0);
    const status::Board board({});
    health::Journal({}, "host", "", [](std::string_view) {}).close(false);
    setrlimit(RLIMIT_FSIZE, &before);
    EXPECT_FALSE(is_blocked(SIGXFSZ));
}

}  // namespace
}  // namespace openib
