// Every work request that the engine posts. Each call gives 0, or the provider's error code.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace openib {

// Local bytes. The key is not needed for what goes inline.
struct Segment {
    const void* address;
    uint32_t size;
    uint32_t key;
};

struct RemoteAddress {
    uint64_t address;
    uint32_t key;
};

// What comes back in the completion, and IBV_SEND_SIGNALED or IBV_SEND_SOLICITED.
struct RequestTag {
    uint64_t id;
    unsigned flags;
};

class SendQueue {
public:
    SendQueue() = default;
    SendQueue(ibv_qp* qp, uint32_t max_inline) : qp_(qp), max_inline_(max_inline) {}
    SendQueue(const SendQueue&) = delete;
    SendQueue& operator=(const SendQueue&) = delete;

    bool fits_inline(size_t size) const { return size <= max_inline_; }

    int send(Segment bytes, RequestTag tag) const {
        Request request(IBV_WR_SEND, bytes, with_inline(tag, bytes));
        return request.post(qp_);
    }

    int send_datagram(Segment bytes, ibv_ah* to, uint32_t qpn, uint32_t qkey,
                      RequestTag tag) const {
        Request request(IBV_WR_SEND, bytes, tag);
        request.verb.wr.ud = {to, qpn, qkey};
        return request.post(qp_);
    }

    int write(Segment bytes, RemoteAddress to, RequestTag tag) const {
        Request request(IBV_WR_RDMA_WRITE, bytes, with_inline(tag, bytes));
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

    // A series of unsignalled writes from one region to another, whose request is made once.
    void prepare_writes(uint32_t local_key, uint32_t remote_key, uint64_t id) {
        prepared_.segment.lkey = local_key;
        prepared_.verb.wr.rdma.rkey = remote_key;
        prepared_.verb.wr_id = id;
    }

    [[gnu::always_inline]] int write_prepared(const void* bytes, size_t size, uint64_t to) {
        prepared_.segment.addr = reinterpret_cast<uintptr_t>(bytes);
        prepared_.segment.length = size;
        prepared_.verb.wr.rdma.remote_addr = to;
        prepared_.verb.send_flags = size <= max_inline_ ? IBV_SEND_INLINE : 0;
        return prepared_.post(qp_);
    }

private:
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

        int post(ibv_qp* qp) { return ibv_post_send(qp, &verb, &refused); }

        ibv_sge segment;
        ibv_send_wr* refused;
        ibv_send_wr verb;
    };

    RequestTag with_inline(RequestTag tag, Segment bytes) const {
        return {tag.id, tag.flags | (fits_inline(bytes.size) ? IBV_SEND_INLINE : 0)};
    }

    ibv_qp* qp_ = nullptr;
    uint32_t max_inline_ = 0;
    Request prepared_{IBV_WR_RDMA_WRITE, {}, {}};
};

}  // namespace openib
