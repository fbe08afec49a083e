// Writes work queue entries straight into an mlx5 send queue. Nothing here can fail: the adapter
// reports a bad request in its completion.
#pragma once

#include <infiniband/mlx5dv.h>

#include <array>
#include <cstddef>

#include "btl_openib/verbs/mlx5/doorbell.h"
#include "btl_openib/verbs/requests.h"

namespace openib::mlx5 {

class SendRing {
public:
    static constexpr uint32_t kMostInline = kLargestEntry - 2 * kSegment - sizeof(uint32_t);
    static constexpr uint8_t kStrongOrder = 3 << 5;  // mlx5dv.h names only the other fence modes

    SendRing() = default;
    // `ids` has a place for each block, where the completion queue finds each request's id.
    SendRing(const mlx5dv_qp& queues, uint32_t qpn, Doorbell& doorbell, uint64_t* ids)
        : blocks_(static_cast<std::byte*>(queues.sq.buf)),
          ids_(ids),
          record_(queues.dbrec + MLX5_SND_DBR),
          doorbell_(&doorbell),
          mask_(queues.sq.wqe_cnt - 1),
          qpn_(qpn << 8) {}

    void on_reset() { next_ = 0; }
    uint32_t qpn() const { return qpn_ >> 8; }
    uint64_t id_of(uint16_t counter) const { return ids_[counter & mask_]; }

    [[gnu::always_inline]] int send(Segment bytes, RequestTag tag) {
        return post(MLX5_OPCODE_SEND, std::array<uint64_t, 0>{}, bytes, tag);
    }

    [[gnu::always_inline]] int send_datagram(Segment bytes, const DatagramTarget& to,
                                             RequestTag tag) {
        static_assert(offsetof(mlx5_wqe_av, key) == 0 && offsetof(mlx5_wqe_av, dqp_dct) == 8);
        // By whole words, which keeps the vector in registers.
        const auto word = [&](size_t index, uint64_t kept = UINT64_MAX) {
            uint64_t value = 0;
            std::memcpy(&value, static_cast<const std::byte*>(to.vector) + 8 * index, sizeof value);
            return value & kept;
        };
        constexpr uint64_t kSecondHalf = uint64_t{UINT32_MAX} << 32;
        const std::array vector{word(0, kSecondHalf) | htobe32(to.qkey),
                                word(1, kSecondHalf) | htobe32(to.qpn | MLX5_EXTENDED_UD_AV),
                                word(2),
                                word(3),
                                word(4),
                                word(5)};
        return post(MLX5_OPCODE_SEND, vector, bytes, tag);
    }

    template <bool kOneBlock = false>
    [[gnu::always_inline]] int write(Segment bytes, RemoteAddress to, RequestTag tag) {
        return post<kOneBlock>(MLX5_OPCODE_RDMA_WRITE,
                               std::array<uint64_t, 2>{htobe64(to.address), htobe32(to.key)}, bytes,
                               tag);
    }

    // With kStrongOrder, it starts only when all before it has completed.
    template <uint8_t kOrder = 0>
    [[gnu::always_inline]] int read(Segment bytes, RemoteAddress from, RequestTag tag) {
        return post<true>(MLX5_OPCODE_RDMA_READ,
                          std::array<uint64_t, 2>{htobe64(from.address), htobe32(from.key)}, bytes,
                          {tag.id, tag.flags & IBV_SEND_SIGNALED}, kOrder);
    }

    int fetch_add(Segment result, RemoteAddress word, uint64_t addend, RequestTag tag) {
        return atomic(MLX5_OPCODE_ATOMIC_FA, result, word, addend, 0, tag);
    }

    int compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value,
                     RequestTag tag) {
        return atomic(MLX5_OPCODE_ATOMIC_CS, result, word, value, compare, tag);
    }

private:
    int atomic(uint8_t opcode, Segment result, RemoteAddress word, uint64_t operand,
               uint64_t compare, RequestTag tag) {
        const std::array<uint64_t, 4> operands{htobe64(word.address), htobe32(word.key),
                                               htobe64(operand), htobe64(compare)};
        return post(opcode, operands, result, tag);
    }

    static void put(std::byte* to, auto value) { std::memcpy(to, &value, sizeof value); }

    // Without a call for the sizes of a header and a little data.
    [[gnu::always_inline]] static void copy_inline(std::byte* to, Segment bytes) {
        const auto* from = static_cast<const std::byte*>(bytes.address);
        const size_t size = bytes.size;
        const auto both_ends = [&](size_t each) __attribute__((always_inline)) {
            std::memcpy(to, from, each);
            std::memcpy(to + size - each, from + size - each, each);
        };
        if (size - 32 <= 32) [[likely]] {
            both_ends(32);
        } else if (size - 16 <= 16) {
            both_ends(16);
        } else if (size > 64 && size <= 128) {
            both_ends(64);
        } else if (size - 8 <= 8) {
            both_ends(8);
        } else {
            std::memcpy(to, from, size);
        }
    }

    // An entry is a control segment, the `operands` of its opcode, and data or a pointer to it.
    // kOneBlock promises that it fits one block, which spares the code for longer entries.
    template <bool kOneBlock = false, size_t kWords>
    [[gnu::always_inline]] int post(uint8_t opcode, const std::array<uint64_t, kWords>& operands,
                                    Segment bytes, RequestTag tag, uint8_t order = 0) {
        constexpr size_t kHead = kSegment + kWords * sizeof(uint64_t);
        const bool is_inline = tag.flags & IBV_SEND_INLINE;
        // To the adapter, a length of 0 means 2 GiB.
        const size_t size = bytes.size == 0 ? kHead
                            : is_inline     ? kHead + sizeof(uint32_t) + bytes.size
                                            : kHead + kSegment;
        const uint32_t segments = (size + kSegment - 1) / kSegment;
        const uint32_t blocks = (size + kBlock - 1) / kBlock;
        const uint32_t first = next_;
        const uint32_t place = first & mask_;
        std::byte* entry = blocks_ + size_t{place} * kBlock;
        if (!kOneBlock && place + blocks - 1 > mask_) [[unlikely]]
            entry = doorbell_->workbench();
        ids_[place] = tag.id;
        next_ = static_cast<uint16_t>(first + blocks);

        const uint64_t flags = order |
                               (tag.flags & IBV_SEND_SIGNALED ? MLX5_WQE_CTRL_CQ_UPDATE : 0) |
                               (tag.flags & IBV_SEND_SOLICITED ? MLX5_WQE_CTRL_SOLICITED : 0);
        put(entry, htobe32(first << 8 | opcode));
        put(entry + 4, htobe32(qpn_ | segments));
        put(entry + 8, flags << 24);
#pragma GCC unroll 6
        for (size_t word = 0; word != kWords; ++word)
            put(entry + kSegment + 8 * word, operands[word]);
        if (bytes.size != 0 && is_inline) {
            put(entry + kHead, htobe32(bytes.size | MLX5_INLINE_SEG));
            copy_inline(entry + kHead + sizeof(uint32_t), bytes);
        } else if (bytes.size != 0) {
            put(entry + kHead,
                mlx5_wqe_data_seg{htobe32(bytes.size), htobe32(bytes.key),
                                  htobe64(reinterpret_cast<uintptr_t>(bytes.address))});
        }
        Doorbell& doorbell = *doorbell_;
        if (!kOneBlock && entry == doorbell.workbench()) [[unlikely]]
            return post_from_workbench(size);
        publish(record_, next_);
        doorbell.ring(entry, kOneBlock ? kBlock : size);
        return 0;
    }

    [[gnu::noinline]] int post_from_workbench(size_t size) {
        const std::byte* entry = doorbell_->workbench();
        const uint32_t blocks = (size + kBlock - 1) / kBlock;
        for (uint32_t block = 0; block < blocks; ++block)
            std::memcpy(blocks_ + ((next_ - blocks + block) & mask_) * kBlock,
                        entry + block * kBlock, kBlock);
        publish(record_, next_);
        doorbell_->ring(entry, size);
        return 0;
    }

    std::byte* blocks_ = nullptr;
    uint64_t* ids_ = nullptr;
    uint32_t* record_ = nullptr;
    Doorbell* doorbell_ = nullptr;
    uint32_t mask_ = 0;
    uint32_t qpn_ = 0;   // as the control segment has it
    uint32_t next_ = 0;  // counts blocks, in 16 bits
};

}  // namespace openib::mlx5
