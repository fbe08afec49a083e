#include "btl_openib/verbs/soft_iwarp.h"

#include <utility>

#include "btl_openib/base/signals.h"

namespace openib {
namespace {

// All such contexts have one provider.
decltype(ibv_context_ops::post_send) post_of_provider;

int post_without_sigpipe(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
    const SwallowedSignal broken_pipe(SIGPIPE);
    return post_of_provider(qp, request, refused);
}

}  // namespace

// ibv_post_send is an inline call through this table, so other devices pay nothing.
void swallow_sigpipe_in_posts(ibv_context& context) {
    post_of_provider = std::exchange(context.ops.post_send, post_without_sigpipe);
}

}  // namespace openib
