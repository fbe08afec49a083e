// Hands requests between two threads. Under ThreadSanitizer, a missing release or acquire shows on
// any processor.
#include "opal/mca/common/openib/completion.h"

#include <gtest/gtest.h>

#include <vector>

// In place of Open MPI's, which the sanitizer cannot see into. Like it, this orders nothing.
int ompi_sync_wait_mt(ompi_wait_sync_t* sync) {
    while (__atomic_load_n(&sync->count, __ATOMIC_RELAXED) > 0) std::this_thread::yield();
    return OPAL_SUCCESS;
}

namespace openib {
namespace {

struct Message {
    ompi_request_t request{};
    int data = 0;
};

void yield_while_pending(ompi_request_t& request) {
    while (completion_of(request).load(std::memory_order_relaxed) == REQUEST_PENDING)
        std::this_thread::yield();
}

int error_for(int number) { return number % 3 == 0 ? MPI_ERR_TRUNCATE : MPI_SUCCESS; }

// The waiter comes first for even numbers, and last for odd ones.
TEST(Completion, TheWaiterSeesWhatTheCompleterWrote) {
    opal_uses_threads = true;
    std::vector<Message> messages(12);
    const std::jthread completer([&] {
        for (int number = 0; Message & message : messages) {
            if (++number % 2 == 0) yield_while_pending(message.request);
            message.data = number;
            message.request.req_status.MPI_ERROR = error_for(number);
            mark_complete(message.request);
        }
    });
    for (int number = 0; Message & message : messages) {
        if (++number % 2 == 1) yield_while_pending(message.request);
        wait_until_complete(message.request);
        EXPECT_EQ(message.data, number);
        EXPECT_EQ(message.request.req_status.MPI_ERROR, error_for(number));
    }
}

TEST(Completion, ACallbackMayKeepTheRequestOpen) {
    ompi_request_t request{};
    request.req_complete_cb = [](ompi_request_t*) { return 1; };
    mark_complete(request);
    EXPECT_FALSE(is_complete(request));
    mark_complete(request);
    EXPECT_TRUE(is_complete(request));
}

}  // namespace
}  // namespace openib
