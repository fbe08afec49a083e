// The memory and the ports that all of a worker's channels draw on. Used under the data lock.
#pragma once

#include "btl_openib/link/link.h"
#include "btl_openib/path/mailbox.h"
#include "btl_openib/path/send_pools.h"
#include "btl_openib/path/short_slots.h"

namespace openib {

// How the transfers of all peers use the ports.
struct RailUse {
    const Adapter* atomic_adapter = nullptr;
    size_t most = 1;                                  // for one transfer
    std::array<size_t, kMaxPorts> bytes_in_flight{};  // by local port
    std::optional<uint8_t> only_port{};               // see Engine::confine_transfers
};

class SendResources {
public:
    // Blocks, and throws if not even the least can be registered.
    explicit SendResources(Domain& domain)
        : domain(domain),
          counters(domain.counters),
          pools(domain.budget, domain.config.max_pool_buffers),
          probe(domain.cache, sizeof(uint64_t), kRemoteRead | kOrdered),
          spare_mirror_slots_(
              std::min(domain.budget.ring_bytes / sizeof(Slot),
                       size_t{2} * domain.config.max_rings * slots_with_spares(kWindow))) {
        // With these, every message can get through however little more can be registered.
        constexpr size_t kSmallBuffersAtFirst = 16;
        const auto stock = [&](BufferPool& pool, size_t count) {
            domain.provisioner.stock(pool, [&] { return count - std::min(count, pool.free()); });
        };
        stock(pools.small(), kSmallBuffersAtFirst);
        stock(pools.large(), 1);
        probe_sink_ = pools.small().take_beyond_cap();
    }

    // Where a read of a peer's probe lands.
    Segment probe_sink(uint8_t device) const {
        return {probe_sink_->data, sizeof(uint64_t), (*probe_sink_->local_keys)[device]};
    }

    // The budget for mirrors of peers' rings of so many slots.
    bool can_afford_mirror(size_t slots) const {
        return spare_mirror_slots_ >= slots_with_spares(slots);
    }
    void charge_mirror(size_t slots) { spare_mirror_slots_ -= slots_with_spares(slots); }
    void refund_mirror(size_t slots) { spare_mirror_slots_ += slots_with_spares(slots); }

    // Null if too many senders have them.
    std::unique_ptr<ShortSlots> take_short_slots(uint8_t local_port, bool for_link) {
        if (spare_short_slots_ < ShortSlots::kFewest + (for_link ? 0 : links_short_slots_))
            return nullptr;
        return std::make_unique<ShortSlots>(spare_short_slots_, counters.rail_bytes(local_port));
    }
    void grow(ShortSlots& slots) const { slots.grow(links_short_slots_); }
    // Senders that come to rest then give theirs up.
    bool short_slots_are_scarce() const {
        return spare_short_slots_ < links_short_slots_ + kOtherShortSlots / 2;
    }

    Mailbox mailbox;
    Domain& domain;
    Counters& counters;
    SendPools pools;
    RailUse rails;
    Buffer* reserved = nullptr;  // from Sender::reserve() to Sender::commit()
    const Slab probe;            // a word that peers read to confirm their puts

private:
    static constexpr uint32_t kOtherShortSlots = 256 * ShortSlots::kFewest;

    // Only a link's first slots may come from these.
    const uint32_t links_short_slots_ = domain.budget.link_cap * ShortSlots::kFewest;
    uint32_t spare_short_slots_ = links_short_slots_ + kOtherShortSlots;
    Buffer* probe_sink_ = nullptr;
    size_t spare_mirror_slots_;
};

}  // namespace openib
