// Posting with ibv_post_send, which every provider has.
#pragma once

#include "btl_openib/verbs/requests.h"

namespace openib {

class ClassicSends {
public:
    explicit ClassicSends(ibv_qp* qp) : qp_(qp) {}

    int send(Segment bytes, RequestTag tag) const {
        return Request(IBV_WR_SEND, bytes, tag).post(qp_);
    }

    int send_datagram(Segment bytes, const DatagramTarget& to, RequestTag tag) const {
        Request request(IBV_WR_SEND, bytes, tag);
        request.verb.wr.ud = {to.handle, to.qpn, to.qkey};
        return request.post(qp_);
    }

    int write(Segment bytes, RemoteAddress to, RequestTag tag) const {
        Request request(IBV_WR_RDMA_WRITE, bytes, tag);
        request.verb.wr.rdma = {to.address, to.key};
        return request.post(qp_);
    }

    int read(Segment bytes, RemoteAddress from, RequestTag tag) const {
        Request request(IBV_WR_RDMA_READ, bytes, tag);
        request.verb.wr.rdma = {from.address, from.key};
        return request.post(qp_);
    }

    int fetch_add(Segment result, RemoteAddress word, uint64_t addend, RequestTag tag) const {
        Request request(IBV_WR_ATOMIC_FETCH_AND_ADD, result, tag);
        request.verb.wr.atomic = {word.address, addend, 0, word.key};
        return request.post(qp_);
    }

    int compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value,
                     RequestTag tag) const {
        Request request(IBV_WR_ATOMIC_CMP_AND_SWP, result, tag);
        request.verb.wr.atomic = {word.address, compare, value, word.key};
        return request.post(qp_);
    }

    ibv_qp* qp() const { return qp_; }

    // Sets only what these operations use; clearing all of it compiles to `rep stos`.
    struct Request {
        Request(ibv_wr_opcode opcode, Segment bytes, RequestTag tag)
            : segment{reinterpret_cast<uintptr_t>(bytes.address), bytes.size, bytes.key} {
            verb.wr_id = tag.id;
            verb.next = nullptr;
            verb.sg_list = &segment;
            verb.num_sge = 1;
            verb.opcode = opcode;
            verb.send_flags = tag.flags;
            verb.imm_data = 0;
        }
        Request(const Request&) = delete;
        Request& operator=(const Request&) = delete;

        int post(ibv_qp* qp) { return ibv_post_send(qp, &verb, &refused); }

        ibv_sge segment;
        ibv_send_wr* refused;
        ibv_send_wr verb;
    };

private:
    ibv_qp* qp_;
};

}  // namespace openib
