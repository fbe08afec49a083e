// The target adapter's half of a request. It runs in the initiator's process, so the target's
// processor stays as idle as it would with hardware.
#pragma once

#include <sys/uio.h>

#include <vector>

#include "contrib/softhca/fabric.h"

namespace softhca {

// Bytes of the initiator's memory, or of the target's.
using Pieces = std::vector<iovec>;

struct Extent {
    uint64_t begin = 0;
    uint64_t end = 0;
};

// Which bytes of a write or send one delivery places.
enum class Part : uint8_t {
    kWhole,
    kAroundGap,  // leaves the request unfinished
    kGap,
    // A write to a relaxed region can land while the one before it still has a gap.
    kAhead,  // all the bytes; leaves the request unfinished
    kNothing,
    // One packet of a write can take a slower route, while the requests behind it go on.
    kAroundLatePacket,  // which is the gap
    kLatePacket,
};

struct Message {
    ibv_qp_type type = IBV_QPT_RC;
    ibv_wr_opcode opcode = IBV_WR_SEND;
    ibv_ah_attr address{};
    uint32_t source_qp = 0;
    uint32_t target_qp = 0;
    uint16_t pkey = 0;
    ibv_mtu mtu = IBV_MTU_256;
    uint32_t psn = 0;
    uint32_t ece_options = 0;
    uint32_t qkey = 0;
    uint32_t immediate = 0;
    bool solicited = false;
    bool read_in_order = false;  // the initiator has promised that
    uint64_t remote_address = 0;
    uint32_t remote_key = 0;
    uint64_t compare_or_add = 0;
    uint64_t swap = 0;
    uint32_t length = 0;
    Part part = Part::kWhole;
    Extent gap;

    [[nodiscard]] bool is_atomic() const {
        return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    }
    [[nodiscard]] bool fetches() const { return opcode == IBV_WR_RDMA_READ || is_atomic(); }
    [[nodiscard]] bool is_write() const {
        return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    [[nodiscard]] bool has_immediate() const {
        return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    [[nodiscard]] uint32_t next_psn() const;
};

struct Reply {
    // RETRY_EXC_ERR stands for no answer, and RNR_RETRY_EXC_ERR for one "receiver not ready".
    ibv_wc_status status = IBV_WC_SUCCESS;
    uint8_t rnr_timer = 0;
    bool relaxed = false;  // it was a write to a region with relaxed ordering
    bool early = false;    // a receive is posted, but the ConnectX model has yet to fetch it
    Duration way_back{};   // of the data that a read or an atomic brings
};

// `local` is the payload, or where a read or an atomic leaves its result.
Reply deliver(Fabric& fabric, const Port& source, const Message& message, const Pieces& local);

Pieces slice(const Pieces& pieces, Extent extent);

// Copies the bytes of this process that `pieces` names. False if they are not all mapped.
bool gather(const Pieces& pieces, std::vector<char>& bytes);

}  // namespace softhca
