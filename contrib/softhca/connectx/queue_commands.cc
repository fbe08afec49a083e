// Commands for completion channels, completion queues and shared receive queues.
#include <rdma/mlx5-abi.h>

#include <bit>

#include "contrib/softhca/connectx/command.h"

namespace softhca::connectx {
namespace {

CompletionRing::Buffer cq_buffer(Session& session, uint64_t address, uint32_t usable,
                                 uint32_t entry_bytes) {
    require(std::cmp_less_equal(usable, session.limits().max_cqe) &&
            (entry_bytes == 64 || entry_bytes == 128));
    return {address, std::bit_ceil(usable + 1), entry_bytes};
}

std::unique_ptr<PinnedBuffer> pin(Session& session, CompletionRing::Buffer buffer) {
    return std::make_unique<PinnedBuffer>(session.context(),
                                          uint64_t{buffer.entries} * buffer.entry_bytes);
}

// softhca's queue is the larger, so that it is the provider's that overruns.
int backing_entries(CompletionRing::Buffer buffer) { return static_cast<int>(2 * buffer.entries); }

template <class Request>
void create_cq_from(Session& session, Command& command, const Request& request, uint32_t flags) {
    const auto driver = command.driver<mlx5_ib_create_cq>();
    require((flags & ~IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN) == 0 && driver.cqe_comp_en == 0,
            EOPNOTSUPP);
    const CompletionRing::Buffer buffer =
        cq_buffer(session, driver.buf_addr, request.cqe, driver.cqe_size);
    std::unique_ptr<PinnedBuffer> pinned = pin(session, buffer);
    const std::lock_guard guard(Adapter::get().mutex);
    const auto channel = session.channels.find(request.comp_channel);
    require(request.comp_channel < 0 || channel != session.channels.end());
    ibv_cq* cq = made(ibv_create_cq(session.verbs(), backing_entries(buffer), nullptr, nullptr,
                                    static_cast<int>(request.comp_vector)));
    const uint32_t handle = session.new_handle();
    session.cqs.emplace(handle, Cq{cq,
                                   std::move(pinned),
                                   {buffer, driver.db_addr, flags != 0},
                                   {request.comp_channel < 0 ? nullptr : channel->second.get(),
                                    request.user_handle},
                                   {&session.async_file.value(), request.user_handle}});
    ib_uverbs_create_cq_resp reply{};
    reply.cq_handle = handle;
    reply.cqe = buffer.entries - 1;
    command.reply(reply);
    command.driver_reply(mlx5_ib_create_cq_resp{handle, 0});
}

}  // namespace

// libibverbs destroys a channel by closing it, which shows when its number comes round again.
void create_channel(Session& session, Command& command) {
    auto channel = std::make_unique<EventFile>(sizeof(ib_uverbs_comp_event_desc));
    const int descriptor = channel->reader();
    const std::lock_guard guard(Adapter::get().mutex);
    session.channels[descriptor] = std::move(channel);
    command.reply(descriptor);
}

void create_cq(Session& session, Command& command) {
    if (!command.is_extended())
        return create_cq_from(session, command, command.core<ib_uverbs_create_cq>(), 0);
    const auto request = command.core<ib_uverbs_ex_create_cq>();
    create_cq_from(session, command, request, request.flags);
}

void resize_cq(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_resize_cq>();
    const auto driver = command.driver<mlx5_ib_resize_cq>();
    Cq& cq = look_up(session.cqs, request.cq_handle);
    const CompletionRing::Buffer buffer =
        cq_buffer(session, driver.buf_addr, request.cqe, driver.cqe_size);
    std::unique_ptr<PinnedBuffer> pinned = pin(session, buffer);
    const std::lock_guard guard(Adapter::get().mutex);
    if (backing_entries(buffer) > cq.verbs->cqe)
        done(ibv_resize_cq(cq.verbs, backing_entries(buffer)));
    cq.ring.move_to(buffer);
    cq.pin = std::move(pinned);
    command.reply(buffer.entries - 1);
}

void destroy_cq(Session& session, Command& command) {
    const uint32_t handle = command.core<ib_uverbs_destroy_cq>().cq_handle;
    Cq& cq = look_up(session.cqs, handle);
    const std::lock_guard guard(Adapter::get().mutex);
    done(ibv_destroy_cq(cq.verbs));
    command.reply(ib_uverbs_destroy_cq_resp{cq.completion_events.finish(), cq.events.finish()});
    session.cqs.erase(handle);
}

void create_srq(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_create_srq>();
    const auto driver = command.driver<mlx5_ib_create_srq>();
    require(driver.flags == 0, EOPNOTSUPP);
    require(std::cmp_less_equal(request.max_sge, session.limits().max_srq_sge));
    const uint32_t segments = std::bit_ceil(std::max(request.max_sge, 1U) + 1);
    const ReceiveRing::Layout layout{driver.buf_addr, driver.db_addr,
                                     std::bit_ceil(request.max_wr + 1),
                                     segments * uint32_t{sizeof(mlx5_wqe_data_seg)}, true};
    auto pinned =
        std::make_unique<PinnedBuffer>(session.context(), uint64_t{layout.entries} * layout.stride);
    ibv_srq_init_attr init{nullptr, {layout.entries, segments - 1, 0}};
    ibv_srq* srq = made(ibv_create_srq(look_up(session.pds, request.pd_handle), &init));
    ReceiveRing ring(layout, SharedReceiveQueue::of(srq).receives.shared(),
                     std::bind_front(ibv_post_srq_recv, srq));
    ib_uverbs_create_srq_resp reply{};
    reply.srq_handle = enter(session.srqs, session.new_handle(),
                             Srq{srq,
                                 std::move(pinned),
                                 std::move(ring),
                                 {&session.async_file.value(), request.user_handle}});
    reply.max_wr = layout.entries - 1;
    reply.max_sge = request.max_sge;
    command.reply(reply);
    command.driver_reply(mlx5_ib_create_srq_resp{reply.srq_handle, 0});
}

void modify_srq(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_modify_srq>();
    Srq& srq = look_up(session.srqs, request.srq_handle);
    require(request.attr_mask == IBV_SRQ_LIMIT &&
            request.srq_limit < SharedReceiveQueue::of(srq.verbs).receives.shared().capacity);
    const std::lock_guard guard(Adapter::get().mutex);
    srq.limit = request.srq_limit;
}

void query_srq(Session& session, Command& command) {
    const Srq& srq = look_up(session.srqs, command.core<ib_uverbs_query_srq>().srq_handle);
    ibv_srq_attr attr{};
    done(ibv_query_srq(srq.verbs, &attr));
    const std::lock_guard guard(Adapter::get().mutex);
    command.reply(ib_uverbs_query_srq_resp{attr.max_wr - 1, attr.max_sge, srq.limit, 0});
}

void destroy_srq(Session& session, Command& command) {
    const uint32_t handle = command.core<ib_uverbs_destroy_srq>().srq_handle;
    Srq& srq = look_up(session.srqs, handle);
    const std::lock_guard guard(Adapter::get().mutex);
    done(ibv_destroy_srq(srq.verbs));
    command.reply(srq.events.finish());
    session.srqs.erase(handle);
}

}  // namespace softhca::connectx
