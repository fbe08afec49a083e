#include "contrib/softhca/connectx/receive_ring.h"

#include <vector>

namespace softhca::connectx {
namespace {

// On Ethernet the field of the service level says which header came.
uint32_t level_or_header(const ibv_wc& wc, bool ethernet) {
    if (!ethernet) return wc.sl;
    return (wc.wc_flags & kWcOverIpv4) != 0 ? 2 : (wc.wc_flags & kWcOverIpv6) != 0 ? 1 : 0;
}

}  // namespace

ReceiveRing::ReceiveRing(const Layout& layout, ReceiveQueue& queue, Post post)
    : layout_(layout), queue_(queue), post_(std::move(post)), small_(layout.entries) {
    queue.small_messages = reinterpret_cast<uintptr_t>(small_.at(0));
    queue.doorbell_record = layout.doorbell_record;
}

bool ReceiveRing::fetch() {
    const uint16_t posted = read_record(at_address<__be32>(layout_.doorbell_record));
    if (posted == queue_.fetched) return false;
    std::vector<ibv_sge> ranges;
    for (; queue_.fetched != posted; ++queue_.fetched) {
        const uint64_t start = layout_.address + uint64_t{next_ % layout_.entries} * layout_.stride;
        std::span segments(at_address<const mlx5_wqe_data_seg>(start),
                           layout_.stride / sizeof(mlx5_wqe_data_seg));
        const uint16_t id = next_++;
        if (layout_.linked) {
            next_ = be16toh(at_address<mlx5_wqe_srq_next_seg>(start)->next_wqe_index);
            segments = segments.subspan(1);
        }
        ranges.clear();
        for (const mlx5_wqe_data_seg& segment : segments) {
            if (be32toh(segment.lkey) == MLX5_INVALID_LKEY) break;
            ranges.push_back(
                {be64toh(segment.addr), be32toh(segment.byte_count), be32toh(segment.lkey)});
        }
        ibv_recv_wr request{id, nullptr, ranges.data(), static_cast<int>(ranges.size())};
        ibv_recv_wr* bad = nullptr;
        if (post_(&request, &bad) != 0) {
            warn("a doorbell record counts more receives than its queue holds");
            queue_.fetched = posted;
            break;
        }
    }
    return true;
}

void ReceiveRing::reset() { queue_.fetched = next_ = completed_ = 0; }

Entry ReceiveRing::complete(const ibv_wc& wc, bool ethernet) {
    ++completed_;
    const bool immediate = (wc.wc_flags & IBV_WC_WITH_IMM) != 0;
    const uint8_t opcode = wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM ? MLX5_CQE_RESP_WR_IMM
                           : immediate                            ? MLX5_CQE_RESP_SEND_IMM
                                                                  : MLX5_CQE_RESP_SEND;
    Entry entry = make_entry(wc, opcode, wc.wr_id);
    if (wc.status != IBV_WC_SUCCESS) return entry;
    const uint32_t header_in_buffer = (wc.wc_flags & IBV_WC_GRH) != 0 ? 1 : 0;
    entry.cqe.flags_rqpn =
        htobe32(header_in_buffer << 28U | level_or_header(wc, ethernet) << 24U | wc.src_qp);
    entry.cqe.slid = htobe16(wc.slid);
    entry.cqe.ml_path = wc.dlid_path_bits;
    entry.cqe.byte_cnt = htobe32(wc.byte_len);
    if (immediate) entry.cqe.imm_inval_pkey = wc.imm_data;
    if ((wc.wc_flags & kWcInSmallSlot) != 0) entry.data = {small_.at(wc.wr_id), wc.byte_len};
    return entry;
}

}  // namespace softhca::connectx
