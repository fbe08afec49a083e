#include "btl_openib/verbs/soft_iwarp.h"

#include <cerrno>
#include <csignal>
#include <utility>

namespace openib {
namespace {

// All such contexts have one provider.
decltype(ibv_context_ops::post_send) post_of_provider;

int post_without_sigpipe(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
    sigset_t pipe;
    sigset_t before;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe, &before);
    const int code = post_of_provider(qp, request, refused);
    // A thread that blocks it anyway may have one of its own pending.
    if (sigismember(&before, SIGPIPE)) return code;
    const int reason = errno;
    const timespec at_once{};
    sigtimedwait(&pipe, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    errno = reason;
    return code;
}

}  // namespace

// ibv_post_send is an inline call through this table, so other devices pay nothing.
void swallow_sigpipe_in_posts(ibv_context& context) {
    post_of_provider = std::exchange(context.ops.post_send, post_without_sigpipe);
}

}  // namespace openib
