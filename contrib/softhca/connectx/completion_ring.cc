#include "contrib/softhca/connectx/completion_ring.h"

#include <cstring>
#include <utility>

namespace softhca::connectx {
namespace {

constexpr size_t kConsumerRecord = 0;
constexpr size_t kArmRecord = 1;
constexpr uint32_t kNeverArmed = UINT32_MAX;
constexpr uint8_t kSolicitedBit = 2;

uint8_t syndrome_of(ibv_wc_status status) {
    switch (status) {
        case IBV_WC_LOC_LEN_ERR:
            return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
        case IBV_WC_LOC_PROT_ERR:
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        case IBV_WC_WR_FLUSH_ERR:
            return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
        case IBV_WC_REM_INV_REQ_ERR:
            return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
        case IBV_WC_REM_ACCESS_ERR:
            return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
        case IBV_WC_REM_OP_ERR:
            return MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
        case IBV_WC_RETRY_EXC_ERR:
            return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
        case IBV_WC_RNR_RETRY_EXC_ERR:
            return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
        default:
            return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
}

}  // namespace

Entry make_entry(const ibv_wc& wc, uint8_t opcode, uint16_t counter) {
    Entry entry;
    entry.cqe.sop_drop_qpn = htobe32(wc.qp_num);
    entry.cqe.wqe_counter = htobe16(counter);
    if (wc.status != IBV_WC_SUCCESS) {
        opcode = opcode == MLX5_CQE_REQ ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
        reinterpret_cast<uint8_t*>(&entry.cqe)[offsetof(mlx5_err_cqe, syndrome)] =
            syndrome_of(wc.status);
    }
    entry.cqe.op_own = opcode << 4U | ((wc.wc_flags & kWcSolicited) != 0 ? kSolicitedBit : 0);
    return entry;
}

// The first request to arm a queue may be all zeros, so the record starts as something else.
CompletionRing::CompletionRing(Buffer buffer, uint64_t doorbell_record, bool ignores_overrun)
    : buffer_(buffer),
      record_(at_address<__be32>(doorbell_record)),
      ignores_overrun_(ignores_overrun),
      request_(kNeverArmed) {
    record_[kArmRecord] = kNeverArmed;
}

// The provider's indices have 24 bits.
uint32_t CompletionRing::entries_after(uint32_t index) const {
    return (produced_ - index) & 0xffffffU;
}

bool CompletionRing::push(const Entry& entry) {
    if (!ignores_overrun_ &&
        entries_after(read_record(record_ + kConsumerRecord)) >= buffer_.entries) {
        return false;
    }
    char* slot = at_address<char>(buffer_.address) +
                 size_t{produced_ % buffer_.entries} * buffer_.entry_bytes;
    char* cqe = slot + buffer_.entry_bytes - sizeof entry.cqe;
    constexpr size_t kLast = offsetof(mlx5_cqe64, op_own);
    std::memcpy(cqe, &entry.cqe, kLast);
    uint8_t last = entry.cqe.op_own | (produced_ / buffer_.entries & MLX5_CQE_OWNER_MASK);
    if (!entry.data.empty()) {
        const bool fits_in_cqe = entry.data.size() <= 32;
        std::ranges::copy(entry.data, fits_in_cqe ? cqe : slot);
        last |= fits_in_cqe ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
    }
    __atomic_store_n(cqe + kLast, static_cast<char>(last), __ATOMIC_RELEASE);
    const unsigned opcode = last >> 4U;
    if ((last & kSolicitedBit) != 0 || opcode == MLX5_CQE_REQ_ERR || opcode == MLX5_CQE_RESP_ERR) {
        last_solicited_ = produced_;
    }
    ++produced_;
    return true;
}

void CompletionRing::move_to(Buffer buffer) {
    Entry mark;
    mark.cqe.op_own = MLX5_CQE_RESIZE_CQ << 4U;
    require(entries_after(read_record(record_ + kConsumerRecord)) < buffer.entries && push(mark));
    buffer_ = buffer;
}

// A request names the entries that its sender had seen, and any later one answers it. After an
// event the sender must count its sequence number up, or it is taken for a repeat.
bool CompletionRing::take_event() {
    const uint32_t request = read_record(record_ + kArmRecord);
    const uint32_t sequence = request >> 28U & 3U;
    if (std::exchange(request_, request) != request && sequence != answered_) {
        const bool solicited_only = (request & MLX5_CQ_DB_REQ_NOT_SOL) != 0;
        armed_ = std::max(armed_, solicited_only ? Armed::kSolicited : Armed::kAll);
    }
    if (armed_ == Armed::kNo) return false;
    const uint32_t unseen = entries_after(request);
    if (armed_ == Armed::kAll ? unseen == 0
                              : !last_solicited_ || produced_ - *last_solicited_ > unseen) {
        return false;
    }
    armed_ = Armed::kNo;
    answered_ = sequence;
    return true;
}

}  // namespace softhca::connectx
