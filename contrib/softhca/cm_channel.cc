#include "contrib/softhca/cm_id.h"

namespace softhca {

CmChannel::CmChannel(std::shared_ptr<Fabric> shared_fabric)
    : rdma_event_channel{},
      fabric(std::move(shared_fabric)),
      node(fabric->join(bell)),
      heap_(*fabric, node),
      office_(heap_.make<CmOffice>(bell)) {
    fd = bell.fd();
    {
        const std::lock_guard fence(node.inbound);
        node.office = office_.get();
    }
    const std::lock_guard guard(process().mutex);
    process().cm_channels[&bell] = fabric.get();
}

CmChannel::~CmChannel() {
    {
        const std::lock_guard fence(node.inbound);
        node.office = nullptr;
    }
    office_.reset();
    fabric->leave(node);
    const std::lock_guard guard(process().mutex);
    process().cm_channels.erase(&bell);
    if (std::ranges::none_of(process().cm_channels,
                             [&](const auto& other) { return other.second == fabric.get(); })) {
        close_unused_cm_contexts(*fabric);
    }
}

CmEvent* CmChannel::next_event() {
    for (;;) {
        CmPacket packet;
        office_->mailbox.take(bell, [&](const CmPacket& next) { packet = next; });
        const std::lock_guard guard(mutex);
        const auto id = ids.find(packet.to.serial);
        if (id == ids.end()) {
            turn_away(packet);
        } else if (std::unique_ptr<CmEvent> event = id->second->receive(packet)) {
            event->pending->add();
            return event.release();
        }
    }
}

void CmChannel::turn_away(const CmPacket& packet) {
    if (packet.kind != CmKind::kRequest && packet.kind != CmKind::kReply) return;
    post_packet(*fabric,
                {.kind = CmKind::kReject, .to = packet.from, .status = kRejectedByConsumer});
}

void CmChannel::add_binding(const CmBinding& binding) {
    const std::lock_guard fence(node.inbound);
    require(office_->binding_count < office_->bindings.size(), ENOMEM);
    office_->bindings[office_->binding_count++] = binding;
}

void CmChannel::remove_bindings(uint64_t serial) {
    const std::lock_guard fence(node.inbound);
    CmBinding* first = office_->bindings.data();
    const auto is_its = [&](const CmBinding& bound) { return bound.endpoint.serial == serial; };
    office_->binding_count = std::remove_if(first, first + office_->binding_count, is_its) - first;
}

void CmChannel::forget(uint64_t serial) {
    ids.erase(serial);
    remove_bindings(serial);
    std::vector<CmPacket> unread;
    office_->mailbox.discard(bell, [&](const CmPacket& packet) {
        if (packet.to.serial == serial) unread.push_back(packet);
        return packet.to.serial == serial;
    });
    for (const CmPacket& packet : unread) turn_away(packet);
}

}  // namespace softhca
