// Entries that a program writes and reads by itself, in the queues that mlx5dv_init_obj reveals.
#include <infiniband/mlx5dv.h>

#include <cstring>

#include "tests/verbs/connectx_rig.h"

namespace verbs_test {
namespace {

template <class... Parts>
Bytes joined(const Parts&... parts) {
    Bytes bytes;
    const auto append = [&](const auto& part) {
        const auto* first = reinterpret_cast<const uint8_t*>(&part);
        for (size_t i = 0; i < sizeof part; ++i) bytes.push_back(first[i]);
    };
    (append(parts), ...);
    return bytes;
}

mlx5_wqe_data_seg pointer_to(const ibv_sge& range) {
    return {htobe32(range.length), htobe32(range.lkey), htobe64(range.addr)};
}

mlx5_wqe_raddr_seg remote_segment(const Remote& remote) {
    return {htobe64(remote.address), htobe32(remote.key), 0};
}

// A host whose queues only the test touches.
class DirectHost : public Host {
public:
    explicit DirectHost(uint16_t entry_bytes = 64, uint32_t qp_flags = 0) {
        qp.reset();
        ibv_cq_init_attr_ex queue{};
        queue.cqe = 15;
        queue.channel = channel.get();
        mlx5dv_cq_init_attr size{};
        size.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
        size.cqe_size = entry_bytes;
        cq.reset(ibv_cq_ex_to_cq(mlx5dv_create_cq(context.get(), &queue, &size)));
        ibv_qp_init_attr_ex init{};
        init.send_cq = init.recv_cq = cq.get();
        init.cap = {8, 8, 1, 1, 0};
        init.qp_type = IBV_QPT_RC;
        init.comp_mask = IBV_QP_INIT_ATTR_PD;
        init.pd = pd.get();
        mlx5dv_qp_init_attr flags{};
        flags.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
        flags.create_flags = qp_flags;
        qp.reset(mlx5dv_create_qp(context.get(), &init, &flags));
        mlx5dv_obj objects{};
        objects.qp = {qp.get(), &queues_};
        objects.cq = {cq.get(), &completions_};
        must(qp && mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) == 0,
             "mlx5dv_init_obj");
    }

    void meet(Host& peer) {
        connect(peer.address());
        peer.connect(address());
    }

    // A signalled entry of one block.
    void write_entry(uint8_t opcode, const Bytes& segments,
                     const std::function<void(mlx5_wqe_ctrl_seg&)>& spoil = {}) {
        auto* control = reinterpret_cast<mlx5_wqe_ctrl_seg*>(static_cast<char*>(queues_.sq.buf) +
                                                             size_t{posted_ % queues_.sq.wqe_cnt} *
                                                                 MLX5_SEND_WQE_BB);
        mlx5dv_set_ctrl_seg(control, posted_, opcode, 0, qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE,
                            1 + segments.size() / 16, 0, 0);
        std::ranges::copy(segments, reinterpret_cast<uint8_t*>(control + 1));
        if (spoil) spoil(*control);
        __atomic_store_n(&queues_.dbrec[MLX5_SND_DBR], htobe32(++posted_), __ATOMIC_RELEASE);
    }

    const mlx5_cqe64& next_entry() {
        const size_t end = (consumed_ % completions_.cqe_cnt + size_t{1}) * completions_.cqe_size;
        auto* entry = reinterpret_cast<mlx5_cqe64*>(static_cast<char*>(completions_.buf) + end) - 1;
        must(eventually([&] {
                 const uint8_t last = __atomic_load_n(&entry->op_own, __ATOMIC_ACQUIRE);
                 return last >> 4U != MLX5_CQE_INVALID &&
                        (last & 1U) == consumed_ / completions_.cqe_cnt % 2;
             }),
             "no completion entry came");
        completions_.dbrec[0] = htobe32(++consumed_);
        return *entry;
    }

    void arm(uint32_t sequence) const {
        completions_.dbrec[1] = htobe32(sequence << 28U | consumed_);
    }

private:
    mlx5dv_qp queues_{};
    mlx5dv_cq completions_{};
    uint32_t posted_ = 0;
    uint32_t consumed_ = 0;
};

// Empty if the entry holds none.
Bytes scattered(const mlx5_cqe64& entry) {
    if ((entry.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64)) == 0) return {};
    const bool before = (entry.op_own & MLX5_INLINE_SCATTER_64) != 0;
    const auto* first = reinterpret_cast<const uint8_t*>(before ? &entry - 1 : &entry);
    return {first, first + be32toh(entry.byte_cnt)};
}

TEST_F(Connectx, InlineDataMayLeadAPointer) {
    DirectHost a;
    Host b;
    a.meet(b);
    a.fill(0, pattern(100, 1));
    a.write_entry(MLX5_OPCODE_NOP, {});
    const std::array<uint8_t, 12> head{1, 2, 3};
    a.write_entry(MLX5_OPCODE_RDMA_WRITE,
                  joined(remote_segment(b.remote()), __be32{htobe32(MLX5_INLINE_SEG | 3U)}, head,
                         pointer_to(a.range(0, 100))));
    EXPECT_EQ(be32toh(a.next_entry().sop_drop_qpn), a.qp->qp_num);
    const mlx5_cqe64& entry = a.next_entry();
    EXPECT_EQ(entry.op_own >> 4U, MLX5_CQE_REQ);
    EXPECT_EQ(be16toh(entry.wqe_counter), 1);
    EXPECT_EQ(be32toh(entry.sop_drop_qpn) >> 24U, MLX5_OPCODE_RDMA_WRITE);
    EXPECT_EQ(b.bytes(0, 3), (Bytes{1, 2, 3}));
    EXPECT_EQ(b.bytes(3, 100), pattern(100, 1));
}

TEST_F(Connectx, AMalformedEntryFailsInItsTurnAndSaysWhy) {
    using Control = mlx5_wqe_ctrl_seg;
    for (const auto& [spoil, complaint] : std::vector<std::pair<void (*)(Control&), const char*>>{
             {[](Control& c) { c.opmod_idx_opcode ^= htobe32(0x100); }, "its index"},
             {[](Control& c) { c.opmod_idx_opcode |= htobe32(0x40); }, "its opcode"},
             {[](Control& c) { c.qpn_ds ^= htobe32(0x100); }, "another queue pair"},
             {[](Control& c) { c.qpn_ds |= htobe32(8); }, "does not cover"},
             {[](Control& c) { c.qpn_ds ^= htobe32(2); }, "too short"},
             {[](Control& c) { (&c)[2].opmod_idx_opcode = 0; }, "length 0"},
             {[](Control& c) { (&c)[2].opmod_idx_opcode = htobe32(MLX5_INLINE_SEG | 13U); },
              "runs past"}}) {
        DirectHost a;
        Host b;
        a.meet(b);
        const Bytes write = joined(remote_segment(b.remote()), pointer_to(a.range(0, 8)));
        testing::internal::CaptureStderr();
        a.write_entry(MLX5_OPCODE_RDMA_WRITE, write);
        a.write_entry(MLX5_OPCODE_RDMA_WRITE, write, spoil);
        settle();
        a.write_entry(MLX5_OPCODE_RDMA_WRITE, write);
        EXPECT_EQ(a.next_entry().op_own >> 4U, MLX5_CQE_REQ);
        for (const int syndrome :
             {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, MLX5_CQE_SYNDROME_WR_FLUSH_ERR}) {
            mlx5_err_cqe entry{};
            std::memcpy(&entry, &a.next_entry(), sizeof entry);
            EXPECT_EQ(entry.op_own >> 4U, MLX5_CQE_REQ_ERR);
            EXPECT_EQ(entry.syndrome, syndrome);
        }
        EXPECT_PRED_FORMAT2(testing::IsSubstring, complaint,
                            testing::internal::GetCapturedStderr());
    }
}

TEST_F(Connectx, SmallDataArrivesInTheEntryAndNotInTheBuffer) {
    struct Case {
        uint16_t entry_bytes;
        uint32_t flags;
        size_t most_sent, most_read;
    };
    for (const Case& given : {Case{64, 0, 32, 0},
                              {128, MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, 64, 64},
                              {128, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, 0, 0}}) {
        DirectHost a(given.entry_bytes, given.flags);
        Host b;
        a.meet(b);
        for (const size_t size : {1, 32, 33, 64, 65}) {
            SCOPED_TRACE(testing::Message() << given.flags << ' ' << size);
            const Bytes data = pattern(size, size);
            const auto expect_data = [&](bool in_entry) {
                EXPECT_EQ(scattered(a.next_entry()), in_entry ? data : Bytes());
                EXPECT_EQ(a.bytes(0, size), in_entry ? Bytes(size) : data);
                a.fill(0, Bytes(size));
            };
            b.fill(0, data);
            ASSERT_EQ(a.receive({a.range(0, 100)}), 0);
            ASSERT_EQ(b.run(IBV_WR_SEND, {b.range(0, size)}), IBV_WC_SUCCESS);
            expect_data(size <= given.most_sent);
            a.write_entry(MLX5_OPCODE_RDMA_READ,
                          joined(remote_segment(b.remote()), pointer_to(a.range(0, size))));
            expect_data(size <= given.most_read);
        }
    }
}

TEST_F(Connectx, ArmingSeesUnreadEntriesAndNeedsANewSequenceNumber) {
    DirectHost a;
    Host b;
    a.meet(b);
    const auto wakes = [&](uint32_t sequence) {
        a.write_entry(MLX5_OPCODE_NOP, {});
        settle();
        a.arm(sequence);
        settle();
        a.next_entry();
        if (!is_readable(a.channel->fd, 0ms)) return false;
        ibv_cq* cq = nullptr;
        void* user = nullptr;
        must(ibv_get_cq_event(a.channel.get(), &cq, &user) == 0, "ibv_get_cq_event");
        ibv_ack_cq_events(cq, 1);
        return true;
    };
    EXPECT_TRUE(wakes(0));
    EXPECT_FALSE(wakes(0));
    EXPECT_TRUE(wakes(1));
}

}  // namespace
}  // namespace verbs_test
