// Polling, and delivery to Open MPI's layers.
#include <fmt/format.h>

#include "opal/mca/btl/openib/module.h"
#include "opal/mca/common/openib/patches/ob1_threads.h"
#include "opal/mca/common/openib/patches/persistent_send.h"
#include "opal/mca/common/openib/turn.h"

namespace openib::btl {
namespace {

Turn turn_to_poll;

[[gnu::always_inline]] inline void deliver(Peer& peer, uint8_t tag, ByteView bytes) {
    if (!mca_btl_base_active_message_trigger[tag].cbfunc) [[unlikely]] {
        if (tag == gpu::kStagingTag) return engine->dispatch(peer, tag, bytes);
        runtime->log.report("tag",
                            fmt::format("rank {} sent a message for a layer that is not in use "
                                        "here (tag {}). Select the same pml on all hosts.",
                                        peer.name.rank, tag));
        Runtime::abort_job();
    }
    deliver_to_upper_layer(&module, endpoint_of(&peer), tag, bytes.data(), bytes.size());
}

[[gnu::always_inline]] inline int poll_engine() {
    return engine->progress([](Peer & peer, uint8_t tag, ByteView bytes)
                                __attribute__((always_inline)) { deliver(peer, tag, bytes); });
}

// ob1 can put messages back in order only within 16 bits, so no thread may pass one that is held in
// a delivery. ob1 calls for progress from a delivery only once it has matched the message.
int progress_in_turn() noexcept {
    if (!turn_to_poll.try_take()) [[unlikely]]
        return turn_to_poll.held_here() ? engine->progress() : 0;
    const int events = poll_engine();
    turn_to_poll.give_up();
    return events;
}

void add_layer(int (*poll)()) {
    const auto handle = [](void*, Peer& peer, uint8_t tag, ByteView bytes) {
        deliver(peer, tag, bytes);
    };
    engine->add_layer(
        {.first_tag = 0, .last_tag = gpu::kStagingTag - 1, .deliver = handle, .poll = poll});
}

// Open MPI registers the component's function whenever the BTL wins a peer.
void poll_in_turns() {
    add_layer(progress_in_turn);
    module.btl_component->btl_progress = progress_in_turn;
    if (opal_progress_unregister(progress) == OPAL_SUCCESS)
        opal_progress_register(progress_in_turn);
}

}  // namespace

int progress() noexcept {
    if (engine->has_owner_of_progress()) [[unlikely]]
        return 0;
    return poll_engine();
}

void start_deliveries() { add_layer(nullptr); }

void serve_ob1() {
    patches::take_buffered_sends();
    patches::order_ob1_threads({poll_in_turns, progress_in_turn});
}

void stop_deliveries() {
    patches::leave_ob1_threads();
    patches::give_back_buffered_sends();
    opal_progress_unregister(progress);
    opal_progress_unregister(progress_in_turn);
    module.btl_component->btl_progress = progress;
    engine->remove_layer(0);
}

}  // namespace openib::btl
