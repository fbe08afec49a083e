#include "contrib/softhca/connectx/send_ring.h"

#include <fmt/core.h>

#include <cstring>

namespace softhca::connectx {
namespace {

constexpr size_t kSegment = 16;
constexpr size_t kBlock = MLX5_SEND_WQE_BB;

// What a request's id remembers for its completion entry.
struct SendId {
    uint16_t counter;
    uint8_t opcode;
    uint8_t scatters;
};

// Bit 32 tells it from a receive's id, which is only a counter.
uint64_t pack(SendId id) {
    return id.counter | uint64_t{id.opcode} << 16U | uint64_t{id.scatters} << 24U |
           uint64_t{1} << 32U;
}

SendId unpack(uint64_t id) {
    return {static_cast<uint16_t>(id), static_cast<uint8_t>(id >> 16U),
            static_cast<uint8_t>(id >> 24U)};
}

void expect(bool condition, const char* fault) {
    if (!condition) throw Failure(EINVAL, fault);
}

// One entry, copied out of the ring, and read from front to back.
class Wqe {
public:
    explicit Wqe(std::span<const char> bytes) : rest_(bytes) {}

    [[nodiscard]] bool at_end() const { return rest_.empty(); }
    template <class Segment>
    [[nodiscard]] Segment peek(size_t size = sizeof(Segment)) const {
        expect(size <= rest_.size(), "it is too short for its opcode");
        Segment segment{};
        std::memcpy(&segment, rest_.data(), size);
        return segment;
    }
    template <class Segment>
    Segment take(size_t size = sizeof(Segment)) {
        const auto segment = peek<Segment>(size);
        rest_ = rest_.subspan(size);
        return segment;
    }
    std::span<const char> take_inline() {
        constexpr size_t kHeader = sizeof(mlx5_wqe_inl_data_seg);
        const size_t length = be32toh(peek<__be32>()) & ~uint32_t{MLX5_INLINE_SEG};
        expect(kHeader + length <= rest_.size(), "its inline data runs past its end");
        const std::span data = rest_.subspan(kHeader, length);
        rest_ = rest_.subspan((kHeader + length + kSegment - 1) / kSegment * kSegment);
        return data;
    }

private:
    std::span<const char> rest_;
};

ibv_wr_opcode verbs_opcode(uint8_t opcode) {
    switch (opcode) {
        case MLX5_OPCODE_SEND:
            return IBV_WR_SEND;
        case MLX5_OPCODE_SEND_IMM:
            return IBV_WR_SEND_WITH_IMM;
        case MLX5_OPCODE_RDMA_WRITE:
            return IBV_WR_RDMA_WRITE;
        case MLX5_OPCODE_RDMA_WRITE_IMM:
            return IBV_WR_RDMA_WRITE_WITH_IMM;
        case MLX5_OPCODE_RDMA_READ:
            return IBV_WR_RDMA_READ;
        case MLX5_OPCODE_ATOMIC_CS:
            return IBV_WR_ATOMIC_CMP_AND_SWP;
        case MLX5_OPCODE_ATOMIC_FA:
            return IBV_WR_ATOMIC_FETCH_AND_ADD;
        default:
            throw Failure(EINVAL, "the model does not have its opcode");
    }
}

// Without a global route, an address vector may end after its first segment.
void take_destination(Wqe& wqe, QueuePair& qp, AddressHandle& handle, ibv_send_wr& request) {
    const bool extended =
        (be32toh(wqe.peek<mlx5_wqe_av>(kSegment).dqp_dct) & MLX5_EXTENDED_UD_AV) != 0;
    const auto vector = wqe.take<mlx5_wqe_av>(extended ? sizeof(mlx5_wqe_av) : kSegment);
    const uint32_t route = be32toh(vector.grh_gid_fl);
    ibv_ah_attr& address = handle.attr;
    address.grh = {
        {}, route & 0xfffffU, static_cast<uint8_t>(route >> 20U), vector.hop_limit, vector.tclass};
    std::ranges::copy(vector.rgid, address.grh.dgid.raw);
    address.port_num = qp.shared().attr.port_num;
    if (qp.owner().profile().transport == Transport::kRoce) {
        expect(std::ranges::equal(vector.rmac, mac_of(address.grh.dgid)),
               "its MAC address is not that of its GID");
        address.is_global = 1;
        address.sl = vector.stat_rate_sl >> 1U & 7U;
    } else {
        address.is_global = route >> 30U & 1U;
        address.sl = vector.stat_rate_sl & 15U;
        address.dlid = be16toh(vector.rlid);
        address.src_path_bits = vector.fl_mlid & 0x7fU;
    }
    handle.pd = qp.pd;
    request.wr.ud = {&handle, be32toh(vector.dqp_dct) & 0xffffffU, be32toh(vector.key.qkey.qkey)};
}

void take_remote_range(Wqe& wqe, ibv_send_wr& request) {
    const auto remote = wqe.take<mlx5_wqe_raddr_seg>();
    const bool adds = request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (!adds && request.opcode != IBV_WR_ATOMIC_CMP_AND_SWP) {
        request.wr.rdma = {be64toh(remote.raddr), be32toh(remote.rkey)};
        return;
    }
    const auto operands = wqe.take<mlx5_wqe_atomic_seg>();
    request.wr.atomic = {be64toh(remote.raddr),
                         be64toh(adds ? operands.swap_add : operands.compare),
                         be64toh(operands.swap_add), be32toh(remote.rkey)};
}

// The top three bits of the control segment's flags.
Order order_of(uint8_t flags) {
    constexpr unsigned kShift = 5;
    switch (flags >> kShift) {
        case 0:
        case MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE >> kShift:
            return Order::kNone;
        case 2:  // the fence alone; libmlx5's also has the small one
        case MLX5_WQE_CTRL_FENCE >> kShift:
            return Order::kFenced;
        case 3:
            return Order::kStrong;
        default:
            throw Failure(EINVAL, "the model does not have its fence mode");
    }
}

Request decode(Wqe wqe, QueuePair& qp) {
    const auto control = wqe.take<mlx5_wqe_ctrl_seg>();
    const uint8_t opcode = be32toh(control.opmod_idx_opcode);
    const bool signalled = (control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) != 0;
    if (opcode == MLX5_OPCODE_NOP) {
        Request nothing;
        nothing.signalled = signalled;
        nothing.verdict = IBV_WC_SUCCESS;
        return nothing;
    }
    ibv_send_wr posted{};
    posted.opcode = verbs_opcode(opcode);
    posted.imm_data = control.imm;
    if (signalled) posted.send_flags |= IBV_SEND_SIGNALED;
    if ((control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED) != 0) posted.send_flags |= IBV_SEND_SOLICITED;
    AddressHandle destination{};
    if (qp.qp_type == IBV_QPT_UD) {
        take_destination(wqe, qp, destination, posted);
    } else if (opcode != MLX5_OPCODE_SEND && opcode != MLX5_OPCODE_SEND_IMM) {
        take_remote_range(wqe, posted);
    }

    std::vector<char> inlined;
    std::vector<ibv_sge> ranges;
    while (!wqe.at_end()) {
        if ((be32toh(wqe.peek<__be32>()) & MLX5_INLINE_SEG) != 0) {
            expect(ranges.empty(), "the model takes no inline data after a pointer");
            const std::span data = wqe.take_inline();
            inlined.insert(inlined.end(), data.begin(), data.end());
        } else {
            const auto pointer = wqe.take<mlx5_wqe_data_seg>();
            expect(pointer.byte_count != 0, "a pointer has length 0, which means 2 GiB");
            ranges.push_back(
                {be64toh(pointer.addr), be32toh(pointer.byte_count), be32toh(pointer.lkey)});
        }
    }
    posted.sg_list = ranges.data();
    posted.num_sge = static_cast<int>(ranges.size());
    Request request = make_request(qp, posted);
    request.order = order_of(control.fm_ce_se);
    expect(inlined.empty() || !request.message.fetches(), "a read or an atomic has inline data");
    request.message.length =
        std::min<uint64_t>(request.message.length + inlined.size(), UINT32_MAX);
    request.head = std::move(inlined);
    return request;
}

}  // namespace

std::array<uint8_t, 6> mac_of(const ibv_gid& gid) {
    const uint64_t hash = hash_of({reinterpret_cast<const char*>(gid.raw), sizeof gid.raw});
    std::array<uint8_t, 6> mac{2};  // locally administered
    std::memcpy(&mac[1], &hash, mac.size() - 1);
    return mac;
}

bool SendRing::fetch() {
    const uint16_t posted = read_record(at_address<__be32>(layout_.doorbell_record));
    const ibv_qp_state state = qp_.shared().state;
    if (posted == next_ || (state != IBV_QPS_RTS && state != IBV_QPS_ERR)) return false;
    Context& context = qp_.owner();
    const std::lock_guard guard(context.mutex);
    // A command may be resetting it.
    if (qp_.shared().state == IBV_QPS_RESET) return false;
    while (next_ != posted) fetch_one(posted - next_);
    count(context.counters(std::max<unsigned>(qp_.shared().attr.port_num, 1)), Counter::kDoorbells);
    qp_.sends().run();
    return true;
}

void SendRing::fetch_one(uint16_t blocks_posted) {
    const auto block = [&](size_t offset) {
        return layout_.address + (next_ + offset) % layout_.blocks * kBlock;
    };
    const auto control = *at_address<const mlx5_wqe_ctrl_seg>(block(0));
    const size_t size = (be32toh(control.qpn_ds) & 0x3fU) * kSegment;
    const size_t blocks = std::clamp<size_t>((size + kBlock - 1) / kBlock, 1, blocks_posted);
    SendId id{next_, static_cast<uint8_t>(be32toh(control.opmod_idx_opcode)), 0};
    try {
        expect(static_cast<uint16_t>(be32toh(control.opmod_idx_opcode) >> 8U) == next_,
               "its index is not its place in the queue");
        expect(be32toh(control.qpn_ds) >> 8U == qp_.qp_num, "it names another queue pair");
        expect(size <= blocks * kBlock, "the doorbell record does not cover it");
        std::array<char, kLargestWqe> bytes{};
        for (size_t i = 0; i < blocks; ++i)
            std::memcpy(&bytes[i * kBlock], at_address<char>(block(i)), kBlock);
        Request request = decode(Wqe({bytes.data(), size}), qp_);
        if (request.signalled && request.message.fetches() &&
            request.message.length <= layout_.scatter_bytes) {
            request.landing = small_.at(next_);
            id.scatters = 1;
        }
        request.id = pack(id);
        qp_.sends().post(std::move(request));
    } catch (const Failure& failure) {
        if (*failure.what() != '\0' && qp_.shared().state != IBV_QPS_ERR) {
            warn(fmt::format("entry {} of queue pair {:#x} is refused: {}", next_, qp_.qp_num,
                             failure.what()));
        }
        Request refused;
        refused.id = pack(id);
        refused.verdict = IBV_WC_LOC_QP_OP_ERR;
        qp_.sends().post(std::move(refused));
    }
    next_ += blocks;
}

bool SendRing::is_send(const ibv_wc& wc) { return wc.wr_id >> 32U != 0; }

Entry SendRing::complete(const ibv_wc& wc) const {
    const SendId id = unpack(wc.wr_id);
    Entry entry = make_entry(wc, MLX5_CQE_REQ, id.counter);
    entry.cqe.sop_drop_qpn |= htobe32(uint32_t{id.opcode} << 24U);
    if (wc.status != IBV_WC_SUCCESS) return entry;
    entry.cqe.byte_cnt = htobe32(wc.byte_len);
    if (id.scatters != 0) entry.data = {small_.at(id.counter), wc.byte_len};
    return entry;
}

}  // namespace softhca::connectx
