#include <gtest/gtest.h>

#include <csignal>

#include "btl_openib/verbs/soft_iwarp.h"

namespace openib {
namespace {

// Posts to a provider that does what the kernel's does on a broken connection.
int post_to_broken_connection() {
    ibv_context context{};
    context.ops.post_send = [](ibv_qp*, ibv_send_wr*, ibv_send_wr**) {
        raise(SIGPIPE);
        errno = ENOTCONN;
        return -1;
    };
    swallow_sigpipe_in_posts(context);
    ibv_qp qp{};
    qp.context = &context;
    return ibv_post_send(&qp, nullptr, nullptr);
}

TEST(SoftIwarp, APostsSigpipeIsSwallowedAndTheApplicationsIsNot) {
    static volatile sig_atomic_t caught;
    caught = 0;
    const auto before = signal(SIGPIPE, [](int) { caught = 1; });
    EXPECT_EQ(post_to_broken_connection(), -1);
    EXPECT_EQ(errno, ENOTCONN);
    EXPECT_EQ(caught, 0);
    raise(SIGPIPE);
    EXPECT_EQ(caught, 1);
    signal(SIGPIPE, before);
}

}  // namespace
}  // namespace openib
