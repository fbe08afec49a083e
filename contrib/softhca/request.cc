#include "contrib/softhca/queue_pair.h"

namespace softhca {
namespace {

void check_opcode(QueuePair& qp, const Message& message) {
    const DeviceProfile& device = qp.owner().profile();
    const bool is_send = message.opcode == IBV_WR_SEND || message.opcode == IBV_WR_SEND_WITH_IMM;
    require(is_send || (qp.qp_type == IBV_QPT_RC && (message.is_write() || message.fetches())));
    require(!message.has_immediate() || device.transport != Transport::kIwarp);
    require(!message.is_atomic() || device.atomics != Feature::kAbsent);
    require(!message.fetches() || qp.shared().attr.max_rd_atomic != 0 ||
            qp.shared().state == IBV_QPS_ERR);
}

void address(QueuePair& qp, const ibv_send_wr& posted, Message& message) {
    const ibv_qp_attr& attr = qp.shared().attr;
    if (qp.qp_type == IBV_QPT_UD) {
        require(posted.wr.ud.ah != nullptr && posted.wr.ud.ah->pd == qp.pd);
        message.address = static_cast<AddressHandle*>(posted.wr.ud.ah)->attr;
        message.target_qp = posted.wr.ud.remote_qpn;
        // A key with its top bit set stands for the queue pair's own.
        message.qkey = posted.wr.ud.remote_qkey >> 31U != 0 ? attr.qkey : posted.wr.ud.remote_qkey;
        message.mtu = IBV_MTU_4096;
        return;
    }
    message.address = attr.ah_attr;
    message.target_qp = attr.dest_qp_num;
    message.mtu = attr.path_mtu;
    message.ece_options = qp.shared().ece_options;
    if (message.is_atomic()) {
        message.remote_address = posted.wr.atomic.remote_addr;
        message.remote_key = posted.wr.atomic.rkey;
        message.compare_or_add = posted.wr.atomic.compare_add;
        message.swap = posted.wr.atomic.swap;
    } else {
        message.remote_address = posted.wr.rdma.remote_addr;
        message.remote_key = posted.wr.rdma.rkey;
    }
}

}  // namespace

Operation Request::operation() const {
    if (message.type == IBV_QPT_UD) return Operation::kDatagram;
    if (message.is_atomic()) return Operation::kAtomic;
    if (message.fetches()) return Operation::kRead;
    return message.is_write() ? Operation::kWrite : Operation::kSend;
}

Request make_request(QueuePair& qp, const ibv_send_wr& posted) {
    Request request;
    request.id = posted.wr_id;
    request.signalled = qp.signals_all() || (posted.send_flags & IBV_SEND_SIGNALED) != 0;
    Message& message = request.message;
    message.type = qp.qp_type;
    message.opcode = posted.opcode;
    message.source_qp = qp.qp_num;
    message.immediate = posted.imm_data;
    message.solicited = (posted.send_flags & IBV_SEND_SOLICITED) != 0;
    check_opcode(qp, message);
    address(qp, posted, message);
    if (qp.qp_type == IBV_QPT_UD)
        request.lost_address = static_cast<AddressHandle*>(posted.wr.ud.ah)->destroyed;
    if ((posted.send_flags & IBV_SEND_FENCE) != 0) request.order = Order::kFenced;

    require(static_cast<uint32_t>(posted.num_sge) <= qp.capacity().max_send_sge);
    require(message.opcode != IBV_WR_RDMA_READ || posted.num_sge <= qp.owner().limits().max_sge_rd);
    request.entries.assign(posted.sg_list, posted.sg_list + posted.num_sge);
    uint64_t length = 0;
    for (const ibv_sge& entry : request.entries) length += entry.length;
    message.length = std::min<uint64_t>(length, UINT32_MAX);
    require(!message.is_atomic() || length == 8);

    // For a read or an atomic the flag has no meaning, and providers ignore it.
    if ((posted.send_flags & IBV_SEND_INLINE) != 0 && !message.fetches()) {
        require(length <= qp.capacity().max_inline_data);
        if (qp.owner().profile().ignores_inline) return request;
        std::vector<char>& copy = request.copy.emplace();
        for (const ibv_sge& entry : request.entries) {
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            const auto* bytes = reinterpret_cast<const char*>(entry.addr);
            copy.insert(copy.end(), bytes, bytes + entry.length);
        }
    }
    return request;
}

}  // namespace softhca
