#include "contrib/softhca/late_packet.h"

namespace softhca {
namespace {

bool forbids_late_packets(Fabric& fabric, uint32_t qp_number, bool adaptive) {
    const Visit target = fabric.visit_qp(qp_number);
    return target && (adaptive ? target.node->has_promised_order.load() : target.node->in_order);
}

}  // namespace

std::shared_ptr<LatePacket> LatePacket::take_from(Message& message, const Pieces& local,
                                                  Context& context) {
    Random* random = context.hostile();
    if (random == nullptr || message.opcode != IBV_WR_RDMA_WRITE || context.is_iwarp())
        return nullptr;
    const bool adaptive = context.profile().adaptive_routing;
    const uint64_t mtu = mtu_bytes(message.mtu);
    const uint64_t packets = (message.length + mtu - 1) / mtu;
    if (packets < (adaptive ? 1 : 2) || !random->chance(0.125) ||
        forbids_late_packets(context.fabric(), message.target_qp, adaptive)) {
        return nullptr;
    }
    const uint64_t begin = random->below(packets) * mtu;
    const Extent extent{begin, std::min<uint64_t>(begin + mtu, message.length)};
    auto packet = std::make_shared<LatePacket>();
    if (!gather(slice(local, extent), packet->bytes_)) return nullptr;
    packet->source_ = context.node().port(message.address.port_num);
    packet->message_ = message;
    packet->message_.part = Part::kLatePacket;
    packet->message_.remote_address += begin;
    packet->message_.length = packet->bytes_.size();
    message.part = Part::kAroundLatePacket;
    message.gap = extent;
    count(context.counters(message.address.port_num), Counter::kLatePackets);
    return packet;
}

ibv_wc_status LatePacket::land(Fabric& fabric) {
    std::vector<char> bytes = std::exchange(bytes_, {});
    if (bytes.empty()) return IBV_WC_SUCCESS;
    return deliver(fabric, source_, message_, {{bytes.data(), bytes.size()}}).status;
}

}  // namespace softhca
