#include "btl_openib/engine/rings.h"

#include <bit>

#include "btl_openib/engine/worker.h"

namespace openib {
namespace {

// A small budget buys a few short rings, not one long one.
constexpr size_t kFewestRings = 4;
constexpr uint32_t kFewestRingSlots = 2;
// After memory was refused at either end.
constexpr int32_t kMessagesBeforeRetry = 1 << 14;

uint32_t slots_per_ring(const Process& process) {
    const size_t affordable = process.budget.ring_bytes / kFewestRings / sizeof(Slot);
    return std::bit_floor(std::clamp<size_t>(
        std::min<size_t>(process.config.ring_slots, affordable), kFewestRingSlots, kWindow));
}

void give_back(Peer& peer, uint64_t seed, bool unaffordable) {
    peer.notices.queue(Kind::kRingReturn, bytes_of(Subject{seed}), unaffordable);
}

// True the first time that this seed, or a later one, is mentioned.
bool note_seed(Connection& connection, uint64_t seed) {
    if (connection.newest_offer != 0 && static_cast<int64_t>(seed - connection.newest_offer) <= 0)
        return false;
    connection.newest_offer = seed;
    connection.awaits_mirror = false;
    return true;
}

}  // namespace

Rings::Rings(Worker& worker)
    : worker_(worker),
      threshold_(worker.config.ring_threshold),
      slots_(slots_per_ring(worker.process)),
      most_(worker.process.fabric.use_rings
                ? std::min<size_t>(
                      worker.config.max_rings,
                      worker.process.budget.ring_bytes / (slots_with_spares(slots_) * sizeof(Slot)))
                : 0),
      last_seed_((random_word() & ~kSeedAsksForAes) | 1 |
                 (can_hash_with_aes() ? kSeedAsksForAes : 0)) {}

Rings::Ring* Rings::ring_of(const Peer& peer) {
    const auto found = std::ranges::find(rings_, &peer, &Ring::peer);
    return found == rings_.end() ? nullptr : &*found;
}

void Rings::on_busy_peer(Peer& peer) {
    Connection& connection = peer.connection();
    connection.small_messages = 0;
    if (ring_of(peer)) return;
    if (rings_.size() < most_) return create(peer);
    const Time now = Clock::now();
    recall_quiet_ring(std::exchange(connection.earned_ring_at, now), now);
}

void Rings::create(Peer& peer) {
    last_seed_ += uint64_t{1} << 33;  // past any sequence number that is added to the last
    rings_.push_back({&peer, last_seed_});
    const auto attach = [this, seed = last_seed_](std::unique_ptr<Slab>& slab) {
        const auto ring = std::ranges::find(rings_, seed, &Ring::seed);
        if (ring == rings_.end()) return;
        Peer& writer = *ring->peer;
        if (!slab) return on_return(writer, seed, true);
        ring->slab = std::move(slab);
        ring->busy_at = Clock::now();
        writer.receiver.attach_ring({worker_.mailbox, writer},
                                    {reinterpret_cast<Slot*>(ring->slab->data()), slots_}, seed);
        worker_.polled.insert(worker_.polled.end() - 1, &writer);
        ++worker_.counters.rings;
        repeat_offer(writer);
        worker_.pump(writer);
    };
    worker_.provisioner.request(slots_with_spares(slots_) * sizeof(Slot), kRemoteWrite, attach);
}

// Only a ring that was quiet for all of the time in which the candidate earned one.
void Rings::recall_quiet_ring(Time candidate_busy_since, Time now) {
    Ring* quietest = nullptr;
    for (Ring& ring : rings_) {
        const uint32_t next = ring.peer->receiver.next();
        if (std::exchange(ring.next_when_seen, next) != next) ring.busy_at = now;
        if (ring.slab && !ring.recalled && (!quietest || ring.busy_at < quietest->busy_at))
            quietest = &ring;
    }
    if (!quietest || quietest->busy_at >= candidate_busy_since ||
        now - quietest->busy_at < worker_.timeouts.turnover ||
        std::ranges::count_if(rings_, &Ring::recalled) >= 2)
        return;
    quietest->recalled = true;
    repeat_offer(*quietest->peer);
    worker_.pump(*quietest->peer);
}

void Rings::repeat_offer(Peer& peer) {
    const Ring* ring = ring_of(peer);
    if (!ring || !ring->slab) return;
    if (ring->recalled) return peer.notices.queue(Kind::kRingRecall, bytes_of(Subject{ring->seed}));
    peer.notices.queue(Kind::kRingOffer, bytes_of(offer_for(peer)));
}

RingOffer Rings::offer_for(const Peer& peer) {
    const Ring& ring = *ring_of(peer);
    return {reinterpret_cast<uintptr_t>(ring.slab->data()), ring.seed, slots_,
            ring.slab->remote_keys()};
}

bool Rings::is_recalling(const Peer& peer) const {
    const auto found = std::ranges::find(rings_, &peer, &Ring::peer);
    return found != rings_.end() && found->recalled;
}

void Rings::on_return(Peer& peer, uint64_t seed, bool unaffordable) {
    const Ring* ring = ring_of(peer);
    if (!ring || ring->seed != seed) return;
    take_back(peer);
    if (unaffordable) peer.connection().small_messages = -kMessagesBeforeRetry;
}

void Rings::take_back(Peer& peer) {
    Ring* ring = ring_of(peer);
    if (!ring) return;
    worker_.inbound.absorb_ring(peer);
    peer.receiver.detach_ring();
    peer.notices.withdraw(Kind::kRingOffer);
    worker_.counters.rings -= std::erase(worker_.polled, &peer);
    worker_.provisioner.dispose(std::move(ring->slab));
    rings_.erase(rings_.begin() + (ring - rings_.data()));
}

bool Rings::on_offer(Link& link, const RingOffer& offer) {
    if (offer.seed == 0 || offer.slots < kFewestRingSlots || offer.slots > kWindow ||
        !std::has_single_bit(offer.slots))
        return false;
    Peer& peer = peer_of(link);
    Connection& connection = peer.connection();
    const Link* bound = peer.sender.link();
    if (!note_seed(connection, offer.seed)) {
        const bool taken = offer.seed == peer.sender.ring_seed() ||
                           (offer.seed == connection.newest_offer && connection.awaits_mirror);
        if (!taken) give_back(peer, offer.seed, false);
    } else if (!bound || !link.alive() || link.opened_at() < bound->opened_at()) {
        // The peer frees a ring when its last link goes, and ours may be from after that.
        give_back(peer, offer.seed, false);
    } else if (!peer.sender.can_afford(offer)) {
        give_back(peer, offer.seed, bound->takes_data() && peer.sender.ring_seed() == 0);
    } else {
        connection.awaits_mirror = true;
        worker_.provisioner.request(
            slots_with_spares(offer.slots) * sizeof(Slot), 0,
            [this, name = peer.name, id = bound->id(), offer](std::unique_ptr<Slab>& slab) {
                on_mirror(name, id, offer, slab);
            });
    }
    return true;
}

void Rings::on_mirror(ProcessName name, uint64_t link_id, const RingOffer& offer,
                      std::unique_ptr<Slab>& slab) {
    Peer* peer = worker_.peers.find(name);
    Connection* connection = peer ? peer->attended.get() : nullptr;
    if (!connection || connection->newest_offer != offer.seed ||
        !std::exchange(connection->awaits_mirror, false))
        return;
    const Link* bound = peer->sender.link();
    if (slab && bound && bound->id() == link_id && peer->sender.can_afford(offer)) {
        peer->sender.attach_ring(offer, std::move(slab));
    } else {
        give_back(*peer, offer.seed, !slab);
    }
    worker_.pump(*peer);
}

void Rings::on_recall(Peer& peer, uint64_t seed) {
    if (seed == peer.sender.ring_seed()) {
        peer.sender.retire_ring();
        if (!peer.sender.all_acknowledged()) peer.notices.solicit(worker_.closing);
        return;
    }
    Connection& connection = peer.connection();
    note_seed(connection, seed);
    if (seed == connection.newest_offer) connection.awaits_mirror = false;
    give_back(peer, seed, false);
}

}  // namespace openib
