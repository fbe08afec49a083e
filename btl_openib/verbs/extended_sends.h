// Posting with the ibv_wr calls, which spare the provider a list to parse.
#pragma once

#include <cerrno>

#include "btl_openib/verbs/requests.h"

namespace openib {

class ExtendedSends {
public:
    explicit ExtendedSends(ibv_qp_ex* qp) : qp_(qp) {}

    int send(Segment bytes, RequestTag tag) const {
        return post(bytes, tag, [&] { ibv_wr_send(qp_); });
    }

    int send_datagram(Segment bytes, const DatagramTarget& to, RequestTag tag) const {
        return post(bytes, tag, [&] {
            ibv_wr_send(qp_);
            ibv_wr_set_ud_addr(qp_, to.handle, to.qpn, to.qkey);
        });
    }

    int write(Segment bytes, RemoteAddress to, RequestTag tag) const {
        return post(bytes, tag, [&] { ibv_wr_rdma_write(qp_, to.key, to.address); });
    }

    int read(Segment bytes, RemoteAddress from, RequestTag tag) const {
        return post(bytes, tag, [&] { ibv_wr_rdma_read(qp_, from.key, from.address); });
    }

    int fetch_add(Segment result, RemoteAddress word, uint64_t addend, RequestTag tag) const {
        return post(result, tag,
                    [&] { ibv_wr_atomic_fetch_add(qp_, word.key, word.address, addend); });
    }

    int compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value,
                     RequestTag tag) const {
        return post(result, tag,
                    [&] { ibv_wr_atomic_cmp_swp(qp_, word.key, word.address, compare, value); });
    }

private:
    template <class Begin>
    int post(Segment bytes, RequestTag tag, Begin begin) const {
        ibv_wr_start(qp_);
        qp_->wr_id = tag.id;
        qp_->wr_flags = tag.flags;  // Soft-RoCE needs IBV_SEND_INLINE here too
        begin();
        if (tag.flags & IBV_SEND_INLINE) {
            ibv_wr_set_inline_data(qp_, const_cast<void*>(bytes.address), bytes.size);
        } else {
            ibv_wr_set_sge(qp_, bytes.key, reinterpret_cast<uintptr_t>(bytes.address), bytes.size);
        }
        const int code = ibv_wr_complete(qp_);
        return code == ENOSPC ? ENOMEM : code;  // Soft-RoCE's word for a full queue
    }

    ibv_qp_ex* qp_;
};

}  // namespace openib
