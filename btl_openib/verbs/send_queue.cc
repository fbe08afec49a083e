#include "btl_openib/verbs/send_queue.h"

#include <algorithm>

namespace openib {

SendQueue::SendQueue(const WorkQueues& queues, uint32_t max_inline)
    : backend_(queues.backend()),
      fence_(backend_ != Backend::kDirect && queues.device().may_place_out_of_order()
                 ? IBV_SEND_FENCE
                 : 0),
      max_inline_(backend_ == Backend::kDirect ? std::min(max_inline, mlx5::SendRing::kMostInline)
                                               : max_inline),
      direct_(queues.new_send_ring()),
      completions_(queues.completion_ring()),
      classic_(queues.qp()),
      extended_(backend_ == Backend::kExtended ? ibv_qp_to_qp_ex(queues.qp()) : nullptr) {}

int SendQueue::send(Segment bytes, RequestTag tag) {
    return with_backend([&](auto& queue) { return queue.send(bytes, with_inline(tag, bytes)); });
}

int SendQueue::send_datagram(Segment bytes, const DatagramTarget& to, RequestTag tag) {
    return with_backend(
        [&](auto& queue) { return queue.send_datagram(bytes, to, with_inline(tag, bytes)); });
}

[[gnu::noinline]] int SendQueue::write_any(Segment bytes, RemoteAddress to, RequestTag tag) {
    return with_backend(
        [&](auto& queue) { return queue.write(bytes, to, with_inline(tag, bytes)); });
}

int SendQueue::write_by_key(Segment bytes, RemoteAddress to, RequestTag tag) {
    return with_backend([&](auto& queue) { return queue.write(bytes, to, tag); });
}

int SendQueue::read_any(Segment bytes, RemoteAddress from, RequestTag tag) {
    return with_backend([&](auto& queue) { return queue.read(bytes, from, tag); });
}

int SendQueue::fetch_add(Segment result, RemoteAddress word, uint64_t addend, RequestTag tag) {
    return with_backend([&](auto& queue) { return queue.fetch_add(result, word, addend, tag); });
}

int SendQueue::compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value,
                            RequestTag tag) {
    return with_backend(
        [&](auto& queue) { return queue.compare_swap(result, word, compare, value, tag); });
}

// The first case, for a header and a scalar, compiles to code that calls nothing.
int SendQueue::write_prepared_otherwise(const void* bytes, uint32_t size, uint64_t to) {
    if (!is_direct()) return write_prepared_any(bytes, size, to);
    if (!fits_inline(size)) return write_prepared_by_key(bytes, size, to);
    if (size - 32 > 32) return write_prepared_any(bytes, size, to);
    return direct_.write({bytes, size, 0}, {to, prepared_.verb.wr.rdma.rkey},
                         {prepared_.verb.wr_id, IBV_SEND_INLINE});
}

[[gnu::noinline]] int SendQueue::write_prepared_any(const void* bytes, uint32_t size, uint64_t to) {
    const Segment segment{bytes, size, prepared_.segment.lkey};
    const RemoteAddress target{to, prepared_.verb.wr.rdma.rkey};
    const uint64_t id = prepared_.verb.wr_id;
    if (backend_ != Backend::kDirect || size == 0) return write_any(segment, target, {id, 0});
    return direct_.write(segment, target, {id, IBV_SEND_INLINE});
}

[[gnu::noinline]] int SendQueue::write_prepared_by_key(const void* bytes, uint32_t size,
                                                       uint64_t to) {
    return direct_.write<true>({bytes, size, prepared_.segment.lkey},
                               {to, prepared_.verb.wr.rdma.rkey}, {prepared_.verb.wr_id, 0});
}

}  // namespace openib
