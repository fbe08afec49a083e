#include "contrib/softhca/queue_memory.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

namespace softhca {
namespace {

constexpr uint64_t kScatterEntry = 16;
constexpr uint64_t kBnxtWqe = 128;

uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }
uint64_t in_pages(uint64_t bytes) { return round_up(bytes, getpagesize()); }
uint64_t power_of_two(uint64_t least) { return std::bit_ceil(least); }

uint64_t mlx4_sends(ibv_qp_type type, const ibv_qp_cap& cap) {
    const uint64_t header = type == IBV_QPT_UD ? 64 : 32;
    // Inline data has a 4-byte header in each 64-byte block.
    const uint64_t blocks = (cap.max_inline_data + header % 64 + 59) / 60;
    const uint64_t data =
        std::max(cap.max_inline_data + 4 * blocks, kScatterEntry * cap.max_send_sge);
    const uint64_t wqe = power_of_two(header + std::max<uint64_t>(data, 32));
    // The adapter prefetches 2 KiB, which must stay free.
    return wqe * power_of_two(cap.max_send_wr + 2048 / wqe + 1);
}

uint64_t mlx5_sends(ibv_qp_type type, const ibv_qp_cap& cap) {
    // ibv_create_qp leaves room in every RC request for binding a memory window.
    const uint64_t header = type == IBV_QPT_UD ? 64 : 192;
    const uint64_t inlined = cap.max_inline_data == 0 ? 0 : cap.max_inline_data + uint64_t{4};
    return power_of_two(cap.max_send_wr *
                        round_up(header + std::max(inlined, kScatterEntry * cap.max_send_sge), 64));
}

uint64_t irdma_queue(uint64_t requests, uint32_t entries, uint32_t inlined, uint64_t reserved) {
    const uint64_t quanta = entries <= 1 && inlined <= 8    ? 1
                            : entries < 4 && inlined <= 39  ? 2
                            : entries < 8 && inlined <= 101 ? 4
                                                            : 8;
    return 32 * power_of_two(requests * quanta + reserved);
}

uint64_t send_queue_bytes(const QueueMemory& memory, ibv_qp_type type, const ibv_qp_cap& cap) {
    if (cap.max_send_wr == 0) return 0;
    if (memory.wqe_bytes != 0) return memory.wqe_bytes * power_of_two(cap.max_send_wr);
    switch (memory.family) {
        case QueueFamily::kMlx4:
            return mlx4_sends(type, cap);
        case QueueFamily::kMlx5:
            return mlx5_sends(type, cap);
        case QueueFamily::kIrdma:
            return irdma_queue(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data, 258);
        case QueueFamily::kBnxtRe:
            // 129 entries stay free, and each has a companion for its packet sequence number.
            return (kBnxtWqe + 16) * power_of_two(cap.max_send_wr + uint64_t{129});
        default:
            return 0;
    }
}

uint64_t receive_queue_bytes(const QueueMemory& memory, uint64_t requests, uint32_t entries) {
    if (requests == 0) return 0;
    if (memory.wqe_bytes != 0) return memory.wqe_bytes * power_of_two(requests);
    switch (memory.family) {
        case QueueFamily::kMlx4:
        case QueueFamily::kMlx5:
            return kScatterEntry * power_of_two(entries) * power_of_two(requests);
        case QueueFamily::kIrdma:
            return irdma_queue(requests, entries, 0, 1);
        case QueueFamily::kBnxtRe:
            return kBnxtWqe * power_of_two(requests + 1);
        default:
            return 0;
    }
}

}  // namespace

uint64_t QueueMemory::of_qp(ibv_qp_type type, const ibv_qp_cap& cap) const {
    return in_pages(send_queue_bytes(*this, type, cap) +
                    receive_queue_bytes(*this, cap.max_recv_wr, cap.max_recv_sge));
}

uint64_t QueueMemory::of_srq(const ibv_srq_attr& attr, uint32_t max_srq_wr) const {
    uint64_t requests = attr.max_wr;
    if (wqe_bytes != 0 || (family != QueueFamily::kMlx4 && family != QueueFamily::kMlx5)) {
        return in_pages(receive_queue_bytes(*this, requests, attr.max_sge));
    }
    // A linked list with a spare entry. mlx5 doubles it if it may, to let used entries cool down.
    if (family == QueueFamily::kMlx5 && 2 * requests < max_srq_wr) requests *= 2;
    return in_pages(receive_queue_bytes(*this, requests + 1, std::max(attr.max_sge, 1U) + 1));
}

uint64_t QueueMemory::of_cq(uint64_t entries) const {
    if (cqe_bytes != 0) return in_pages(cqe_bytes * power_of_two(entries + 1));
    if (family == QueueFamily::kNone) return 0;
    if (family == QueueFamily::kIrdma) return in_pages(64 * (entries + 1));
    return in_pages((family == QueueFamily::kBnxtRe ? 32 : 64) * power_of_two(entries + 1));
}

}  // namespace softhca
