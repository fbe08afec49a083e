// Every work request that the engine posts. Each call gives 0, or the provider's error code. The
// caller must not have more requests outstanding than the queue was made for.
#pragma once

#include "btl_openib/verbs/classic_sends.h"
#include "btl_openib/verbs/extended_sends.h"
#include "btl_openib/verbs/work_queues.h"

namespace openib {

class SendQueue {
    template <class Post>
    [[gnu::always_inline]] int with_backend(Post post) {
        if (backend_ == Backend::kDirect) return post(direct_);
        return backend_ == Backend::kClassic ? post(classic_) : post(extended_);
    }

public:
    // There is one for each queue pair, from when that is new or has been reset.
    SendQueue(const WorkQueues& queues, uint32_t max_inline);
    SendQueue(const SendQueue&) = delete;
    SendQueue& operator=(const SendQueue&) = delete;

    void on_reset() { direct_.on_reset(); }
    bool is_direct() const { return backend_ == Backend::kDirect; }
    uint32_t max_inline() const { return max_inline_; }
    bool fits_inline(size_t size) const { return size <= max_inline_; }

    int send(Segment bytes, RequestTag tag);
    // These two are for 16 to 128 bytes that fit inline. For the direct back end, which the second
    // needs, they compile to code that calls nothing.
    [[gnu::always_inline]] int send_short(const void* bytes, uint32_t size, uint64_t id) {
        if (size - 16 > 128 - 16) __builtin_unreachable();
        return is_direct() ? direct_.send({bytes, size, 0}, {id, IBV_SEND_INLINE})
                           : send({bytes, size, 0}, {id, 0});
    }
    [[gnu::always_inline]] int send_short_datagram(const void* bytes, uint32_t size,
                                                   const DatagramTarget& to, RequestTag tag) {
        if (size - 16 > 128 - 16) __builtin_unreachable();
        return direct_.send_datagram({bytes, size, 0}, to, {tag.id, tag.flags | IBV_SEND_INLINE});
    }
    int send_datagram(Segment bytes, const DatagramTarget& to, RequestTag tag);
    // A write of a word or two, and a read, compile to code that calls nothing.
    [[gnu::always_inline]] int write(Segment bytes, RemoteAddress to, RequestTag tag) {
        if (backend_ != Backend::kDirect || bytes.size - 8 > 8 || !fits_inline(bytes.size))
            return write_any(bytes, to, tag);
        return direct_.write<true>(bytes, to, {tag.id, tag.flags | IBV_SEND_INLINE});
    }
    int write_by_key(Segment bytes, RemoteAddress to, RequestTag tag);  // never inline
    [[gnu::always_inline]] int read(Segment bytes, RemoteAddress from, RequestTag tag) {
        if (backend_ != Backend::kDirect || bytes.size == 0) return read_any(bytes, from, tag);
        return direct_.read(bytes, from, tag);
    }
    // A read, not empty, that no earlier write is still behind. If needs_leading_read(), the
    // request before it must be a read: verbs' fence waits only for reads, but those complete after
    // earlier writes.
    [[gnu::always_inline]] int read_in_order(Segment bytes, RemoteAddress from, RequestTag tag) {
        if (backend_ != Backend::kDirect)
            return read_any(bytes, from, {tag.id, tag.flags | fence_});
        if (bytes.size == 0) __builtin_unreachable();
        return direct_.read<mlx5::SendRing::kStrongOrder>(bytes, from, tag);
    }
    bool needs_leading_read() const { return fence_ != 0; }
    int fetch_add(Segment result, RemoteAddress word, uint64_t addend, RequestTag tag);
    int compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value,
                     RequestTag tag);

    // The direct back end's shortcut past CompletionQueue::poll. If the next completion is a
    // success of this queue, it gives its id, and otherwise 0. Looks up to `polls` times.
    [[gnu::always_inline]] uint64_t peek_completion(unsigned polls) const {
        if (!completions_) return 0;
        const auto counter = completions_->peek_send(direct_.qpn(), polls);
        return counter ? direct_.id_of(*counter) : 0;
    }
    void consume_peeked() { completions_->consume_peeked(); }

    // A series of unsignalled writes from one region to another, whose request is made once.
    void prepare_writes(uint32_t local_key, uint32_t remote_key, uint64_t id) {
        prepared_.segment.lkey = local_key;
        prepared_.verb.wr.rdma.rkey = remote_key;
        prepared_.verb.wr_id = id;
    }

    [[gnu::always_inline]] int write_prepared(const void* bytes, size_t size, uint64_t to) {
        if (backend_ != Backend::kClassic) return write_prepared_otherwise(bytes, size, to);
        prepared_.segment.addr = reinterpret_cast<uintptr_t>(bytes);
        prepared_.segment.length = size;
        prepared_.verb.wr.rdma.remote_addr = to;
        prepared_.verb.send_flags = size <= max_inline_ ? IBV_SEND_INLINE : 0;
        return prepared_.post(classic_.qp());
    }

private:
    int write_any(Segment bytes, RemoteAddress to, RequestTag tag);
    int read_any(Segment bytes, RemoteAddress from, RequestTag tag);
    int write_prepared_any(const void* bytes, uint32_t size, uint64_t to);
    int write_prepared_by_key(const void* bytes, uint32_t size, uint64_t to);
    int write_prepared_otherwise(const void* bytes, uint32_t size, uint64_t to);

    RequestTag with_inline(RequestTag tag, Segment bytes) const {
        return {tag.id, tag.flags | (fits_inline(bytes.size) ? IBV_SEND_INLINE : 0)};
    }

    const Backend backend_;
    const uint8_t fence_;  // IBV_SEND_FENCE, if a read in order needs it
    const uint32_t max_inline_;
    mlx5::SendRing direct_;
    mlx5::CompletionRing* const completions_;  // null for the other back ends
    ClassicSends classic_;
    ExtendedSends extended_;
    ClassicSends::Request prepared_{IBV_WR_RDMA_WRITE, {}, {}};
};

}  // namespace openib
