// Reads an mlx5 completion queue directly, and does the rest of what libmlx5 then leaves to us:
// arming it, and dropping the entries of a queue pair that has gone.
#pragma once

#include <atomic>
#include <optional>

#include "btl_openib/verbs/mlx5/receive_ring.h"
#include "btl_openib/verbs/qpn_table.h"

namespace openib::mlx5 {

class CompletionRing;

// Where the requests of one queue pair are recorded.
struct Requests {
    const uint64_t* send_ids = nullptr;  // by block
    uint32_t send_mask = 0;
    ReceiveRing* receives = nullptr;
    CompletionRing* completions = nullptr;
};

// No program gets the queue pairs 0 and 1. The first stands for any that has gone and has left a
// shared receive behind, and the second is in no table.
inline constexpr uint32_t kOrphanQpn = 0;
inline constexpr uint32_t kDroppedQpn = 1;

class CompletionRing {
public:
    // The queue must be new.
    CompletionRing(const mlx5dv_cq& queue, const QpnTable<Requests>& queue_pairs);

    [[gnu::always_inline]] int poll(ibv_wc* completions, int room) {
        return holds_entry(consumed_) ? read(completions, room) : 0;
    }

    // As poll() for one entry, but only if that is a message which lies in its buffer.
    [[gnu::always_inline]] bool poll_receive(ibv_wc& completion) {
        const mlx5_cqe64& entry = entry_at(consumed_);
        const uint8_t expected = MLX5_CQE_RESP_SEND << 4 | ((consumed_ & count_) != 0);
        constexpr uint8_t kSolicited = 2;
        if ((__atomic_load_n(&entry.op_own, __ATOMIC_ACQUIRE) & ~kSolicited) != expected)
            return false;
        order_loads_from_device();
        completion.qp_num = be32toh(entry.sop_drop_qpn) & kLow24;
        const Requests* requests = queue_pairs_.find(completion.qp_num);
        if (!requests) [[unlikely]]
            return false;
        completion.status = IBV_WC_SUCCESS;
        describe_receive(entry, *requests, completion);
        consume_peeked();
        return true;
    }

    // The next entry's counter, if it is a success of this send queue. Looks up to `polls` times.
    [[gnu::always_inline]] std::optional<uint16_t> peek_send(uint32_t qpn, unsigned polls) const {
        while (!holds_entry(consumed_)) {
            if (--polls == 0) return std::nullopt;
        }
        order_loads_from_device();
        const mlx5_cqe64& entry = entry_at(consumed_);
        if (entry.op_own >> 4 != MLX5_CQE_REQ || (be32toh(entry.sop_drop_qpn) & kLow24) != qpn)
            return std::nullopt;
        return be16toh(entry.wqe_counter);
    }
    void consume_peeked() { consume_until(consumed_ + 1); }

    // No completion will name this queue pair, which the adapter has destroyed or reset.
    void forget(uint32_t qpn, bool shared_receives);

    // These two may run beside the others, on one thread at a time.
    void arm_for_solicited();
    void note_event() { ++events_; }

private:
    static constexpr size_t kConsumerRecord = 0;
    static constexpr size_t kArmRecord = 1;
    static constexpr uint32_t kLow24 = 0xffffff;

    mlx5_cqe64& entry_at(uint32_t index) const {
        return *reinterpret_cast<mlx5_cqe64*>(entries_ + (size_t{index & (count_ - 1)} << shift_));
    }

    // The owner bit changes with each lap.
    bool holds_entry(uint32_t index) const {
        const uint8_t last = __atomic_load_n(&entry_at(index).op_own, __ATOMIC_ACQUIRE);
        return (last & MLX5_CQE_OWNER_MASK) == ((index & count_) != 0);
    }
    void consume_until(uint32_t index) {
        order_loads_from_device();
        std::atomic_ref(consumed_).store(index, std::memory_order_relaxed);
        publish(records_ + kConsumerRecord, index & kLow24);
    }

    [[gnu::always_inline]] static const ReceiveRequest& describe_receive(const mlx5_cqe64& entry,
                                                                         const Requests& requests,
                                                                         ibv_wc& completion) {
        const ReceiveRequest& request = requests.receives->complete(be16toh(entry.wqe_counter));
        completion.wr_id = request.id;
        completion.byte_len = be32toh(entry.byte_cnt);
        completion.src_qp = be32toh(entry.flags_rqpn) & kLow24;
        return request;
    }

    int read(ibv_wc* completions, int room);
    bool translate(const mlx5_cqe64& entry, ibv_wc& completion) const;

    std::byte* const entries_;  // of a 128-byte entry, the second half
    const uint32_t count_;
    const uint32_t shift_;
    uint32_t consumed_ = 0;
    uint32_t* const records_;
    const QpnTable<Requests>& queue_pairs_;
    std::byte* const register_page_;
    const uint32_t number_;
    uint32_t events_ = 0;
};

}  // namespace openib::mlx5
