#include "btl_openib/verbs/mlx5/completion_ring.h"

#include <bit>

namespace openib::mlx5 {
namespace {

ibv_wc_status status_of(uint8_t syndrome) {
    switch (syndrome) {
        case MLX5_CQE_SYNDROME_WR_FLUSH_ERR:
            return IBV_WC_WR_FLUSH_ERR;
        case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR:
            return IBV_WC_RETRY_EXC_ERR;
        case MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR:
            return IBV_WC_RNR_RETRY_EXC_ERR;
        case MLX5_CQE_SYNDROME_BAD_RESP_ERR:
            return IBV_WC_BAD_RESP_ERR;
        case MLX5_CQE_SYNDROME_MW_BIND_ERR:
            return IBV_WC_MW_BIND_ERR;
        case MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR:
            return IBV_WC_LOC_ACCESS_ERR;
        case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR:
            return IBV_WC_LOC_LEN_ERR;
        case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR:
            return IBV_WC_LOC_PROT_ERR;
        case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR:
            return IBV_WC_LOC_QP_OP_ERR;
        case MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR:
            return IBV_WC_REM_ABORT_ERR;
        case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR:
            return IBV_WC_REM_ACCESS_ERR;
        case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR:
            return IBV_WC_REM_INV_REQ_ERR;
        case MLX5_CQE_SYNDROME_REMOTE_OP_ERR:
            return IBV_WC_REM_OP_ERR;
        default:
            return IBV_WC_GENERAL_ERR;
    }
}

bool is_send(uint8_t opcode) { return opcode == MLX5_CQE_REQ || opcode == MLX5_CQE_REQ_ERR; }

[[gnu::cold]] void describe_error(const mlx5_cqe64& entry, ibv_wc& completion) {
    const auto error = std::bit_cast<mlx5_err_cqe>(entry);
    completion.status = status_of(error.syndrome);
    completion.vendor_err = error.vendor_err_synd;
}

// A small message arrives in the entry, and not in its buffer.
void gather_scattered(const mlx5_cqe64& entry, const Segment& room, ibv_wc& completion) {
    if (completion.byte_len > room.size) {
        completion.status = IBV_WC_LOC_LEN_ERR;
        return;
    }
    const mlx5_cqe64* data = entry.op_own & MLX5_INLINE_SCATTER_32 ? &entry : &entry - 1;
    std::memcpy(const_cast<void*>(room.address), data, completion.byte_len);
}

}  // namespace

CompletionRing::CompletionRing(const mlx5dv_cq& queue, const QpnTable<Requests>& queue_pairs)
    : entries_(static_cast<std::byte*>(queue.buf) + queue.cqe_size - sizeof(mlx5_cqe64)),
      count_(queue.cqe_cnt),
      shift_(std::countr_zero(queue.cqe_size)),
      records_(queue.dbrec),
      queue_pairs_(queue_pairs),
      register_page_(static_cast<std::byte*>(queue.cq_uar)),
      number_(queue.cqn) {
    // As if from the lap before the first, so that the owner bit alone says what is new.
    for (uint32_t index = 0; index < count_; ++index) entry_at(index).op_own |= MLX5_CQE_OWNER_MASK;
}

[[gnu::always_inline]] inline bool CompletionRing::translate(const mlx5_cqe64& entry,
                                                             ibv_wc& completion) const {
    const uint32_t qpn = be32toh(entry.sop_drop_qpn) & kLow24;
    const Requests* requests = queue_pairs_.find(qpn);
    if (!requests) [[unlikely]]
        return false;
    const uint8_t opcode = entry.op_own >> 4;
    const uint16_t counter = be16toh(entry.wqe_counter);
    completion.qp_num = qpn;
    completion.status = IBV_WC_SUCCESS;
    if (opcode == MLX5_CQE_RESP_SEND) [[likely]] {
        const ReceiveRequest& request = requests->receives->complete(counter);
        completion.wr_id = request.id;
        completion.byte_len = be32toh(entry.byte_cnt);
        completion.src_qp = be32toh(entry.flags_rqpn) & kLow24;
        if (entry.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64))
            gather_scattered(entry, request.room, completion);
    } else if (is_send(opcode)) {
        completion.wr_id = requests->send_ids[counter & requests->send_mask];
        if (opcode == MLX5_CQE_REQ_ERR) describe_error(entry, completion);
    } else {
        // No peer of ours sends immediate data or invalidations, so these read as empty messages.
        completion.wr_id = requests->receives->complete(counter).id;
        completion.byte_len = completion.src_qp = 0;
        if (opcode == MLX5_CQE_RESP_ERR) describe_error(entry, completion);
    }
    return true;
}

int CompletionRing::read(ibv_wc* completions, int room) {
    uint32_t index = consumed_;
    int count = 0;
    do {
        order_loads_from_device();
        count += translate(entry_at(index++), completions[count]);
    } while (count != room && holds_entry(index));
    consume_until(index);
    return count;
}

// The entries stay in place under another number, so that shared receives still come back.
void CompletionRing::forget(uint32_t qpn, bool shared_receives) {
    for (uint32_t index = consumed_; index - consumed_ < count_ && holds_entry(index); ++index) {
        order_loads_from_device();
        mlx5_cqe64& entry = entry_at(index);
        if ((be32toh(entry.sop_drop_qpn) & kLow24) != qpn) continue;
        entry.sop_drop_qpn =
            htobe32(shared_receives && !is_send(entry.op_own >> 4) ? kOrphanQpn : kDroppedQpn);
    }
}

// An index that is out of date can only raise an event too many.
void CompletionRing::arm_for_solicited() {
    const uint32_t consumed = std::atomic_ref(consumed_).load(std::memory_order_relaxed);
    const uint32_t request = (events_ & 3) << 28 | MLX5_CQ_DB_REQ_NOT_SOL | (consumed & kLow24);
    publish(records_ + kArmRecord, request);
    flush_register_stores();
    *reinterpret_cast<volatile uint64_t*>(register_page_ + MLX5_CQ_DOORBELL) =
        htobe64(uint64_t{request} << 32 | number_);
    flush_register_stores();
}

}  // namespace openib::mlx5
