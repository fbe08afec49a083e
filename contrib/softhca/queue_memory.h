// How much host memory an adapter family pins for its queues, after rdma-core's providers.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace softhca {

enum class QueueFamily : uint8_t { kNone, kMlx4, kMlx5, kIrdma, kBnxtRe };

// Sizes are in whole pages.
struct QueueMemory {
    QueueFamily family = QueueFamily::kNone;
    // Other than 0, these replace the family's sizes.
    uint32_t wqe_bytes = 0;
    uint32_t cqe_bytes = 0;

    // With an SRQ, `cap` has no receives.
    [[nodiscard]] uint64_t of_qp(ibv_qp_type type, const ibv_qp_cap& cap) const;
    [[nodiscard]] uint64_t of_srq(const ibv_srq_attr& attr, uint32_t max_srq_wr) const;
    [[nodiscard]] uint64_t of_cq(uint64_t entries) const;
};

}  // namespace softhca
