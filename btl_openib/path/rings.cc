#include "btl_openib/path/rings.h"

namespace openib {
namespace {

// A small budget buys a few short rings, not one long one.
constexpr size_t kFewestRings = 4;
constexpr uint32_t kFewestRingSlots = 2;
// After memory was refused at either end.
constexpr int32_t kMessagesBeforeRetry = 1 << 14;
// A peer that has found all rings taken. They change hands much more slowly than this.
constexpr int32_t kMessagesBeforeAskingAgain = 48;

uint32_t slots_per_ring(const Process& process) {
    const size_t affordable = process.budget.ring_bytes / kFewestRings / sizeof(Slot);
    return std::bit_floor(std::clamp<size_t>(
        std::min<size_t>(process.config.ring_slots, affordable), kFewestRingSlots, kWindow));
}

size_t most_rings(const Process& process, uint32_t slots) {
    if (!process.fabric.use_rings) return 0;
    return std::min<size_t>(process.config.max_rings,
                            process.budget.ring_bytes / (slots_with_spares(slots) * sizeof(Slot)));
}

void give_back(Channel& channel, uint64_t seed, bool unaffordable) {
    channel.notices().queue(Kind::kRingReturn, bytes_of(Subject{seed}), unaffordable);
}

// True the first time that this seed, or a later one, is mentioned.
bool note_seed(Channel::RingAccount& account, uint64_t seed) {
    if (account.newest_offer != 0 && static_cast<int64_t>(seed - account.newest_offer) <= 0)
        return false;
    account.newest_offer = seed;
    account.awaits_mirror = false;
    return true;
}

}  // namespace

Rings::Rings(ChannelSet& set, ChannelTable& channels)
    : set_(set),
      channels_(channels),
      provisioner_(set.resources.domain.provisioner),
      threshold_(set.resources.domain.config.ring_threshold),
      slots_(slots_per_ring(set.resources.domain.process)),
      most_(most_rings(set.resources.domain.process, slots_)),
      last_seed_((random_word() & ~kSeedAsksForAes) | 1 |
                 (can_hash_with_aes() ? kSeedAsksForAes : 0)) {}

Rings::Ring* Rings::ring_of(const Channel& channel) {
    const auto found = std::ranges::find(rings_, &channel, &Ring::channel);
    return found == rings_.end() ? nullptr : &*found;
}

void Rings::on_earned(Channel& channel, const Link& link) {
    int32_t& count = channel.ring_account().small_messages;
    count = most_ == 0 ? INT32_MIN : 0;
    if (most_ == 0 || ring_of(channel)) return;
    if (rings_.size() == most_) {
        count = -kMessagesBeforeAskingAgain;
        return channel.report(event::RingWanted{});
    }
    last_seed_ += uint64_t{1} << 33;  // past any sequence number that is added to the last
    rings_.push_back({&channel, last_seed_});
    link.ask_if_ordered([this, seed = last_seed_, id = link.id()](bool ordered) {
        create(seed, ordered ? id : 0);
    });
}

void Rings::create(uint64_t seed, uint64_t ordered_link) {
    const auto attach = [this, seed, ordered_link](std::unique_ptr<Slab>& slab) {
        const auto ring = std::ranges::find(rings_, seed, &Ring::seed);
        if (ring == rings_.end()) return;
        Channel& writer = *ring->channel;
        if (!slab) return on_return(writer, seed, true);
        ring->slab = std::move(slab);
        ring->ordered_link = ordered_link;
        writer.receiver().attach_ring(writer.inbox(),
                                      {reinterpret_cast<Slot*>(ring->slab->data()), slots_}, seed,
                                      ordered_link != 0);
        polled_.insert(polled_.end() - 1, &writer);
        ++set_.resources.counters.rings;
        repeat_offer(writer);
        writer.pump();
    };
    provisioner_.request(ring_bytes(slots_), kRemoteWrite, attach);
}

std::vector<WorkerControl::RingHolder> Rings::holders() const {
    std::vector<WorkerControl::RingHolder> all;
    for (const Ring& ring : rings_) {
        if (ring.slab) all.push_back({ring.channel->name(), ring.recalled});
    }
    return all;
}

void Rings::recall(Channel& channel) {
    ring_of(channel)->recalled = true;
    repeat_offer(channel);
    channel.pump();
}

bool Rings::is_recalling(ProcessName peer) const {
    return std::ranges::any_of(
        rings_, [&](const Ring& ring) { return ring.recalled && ring.channel->name() == peer; });
}

void Rings::repeat_offer(Channel& channel) {
    const Ring* ring = ring_of(channel);
    if (!ring || !ring->slab) return;
    if (ring->recalled)
        return channel.notices().queue(Kind::kRingRecall, bytes_of(Subject{ring->seed}));
    channel.notices().queue(
        Kind::kRingOffer,
        bytes_of(RingOffer{reinterpret_cast<uintptr_t>(ring->slab->data()), ring->seed, slots_,
                           ring->ordered_link, ring->slab->remote_keys()}));
}

void Rings::on_return(Channel& channel, uint64_t seed, bool unaffordable) {
    const Ring* ring = ring_of(channel);
    if (!ring || ring->seed != seed) return;
    take_back(channel);
    if (unaffordable) channel.ring_account().small_messages = -kMessagesBeforeRetry;
}

void Rings::take_back(Channel& channel) {
    Ring* ring = ring_of(channel);
    if (!ring) return;
    channel.absorb_ring();
    channel.receiver().detach_ring();
    channel.notices().withdraw(Kind::kRingOffer);
    set_.resources.counters.rings -= std::erase(polled_, &channel);
    provisioner_.dispose(std::move(ring->slab));
    rings_.erase(rings_.begin() + (ring - rings_.data()));
}

bool Rings::on_offer(Link& link, const RingOffer& offer) {
    if (offer.seed == 0 || offer.slots < kFewestRingSlots || offer.slots > kWindow ||
        !std::has_single_bit(offer.slots))
        return false;
    Channel& channel = link.channel();
    Channel::RingAccount& account = channel.ring_account();
    const Sender& sender = channel.sender();
    const Link* bound = sender.link();
    if (!note_seed(account, offer.seed)) {
        const bool taken = offer.seed == sender.ring_seed() ||
                           (offer.seed == account.newest_offer && account.awaits_mirror);
        if (!taken) give_back(channel, offer.seed, false);
    } else if (!bound || !link.alive() || link.opened_at() < bound->opened_at() ||
               (offer.ordered_link != 0 && offer.ordered_link != bound->id())) {
        // The peer frees its ring whenever it has no link to us. That may have happened between an
        // offer on an older link and the opening of the link that we would write through.
        give_back(channel, offer.seed, false);
    } else if (!sender.can_afford(offer)) {
        give_back(channel, offer.seed, bound->takes_data() && sender.ring_seed() == 0);
    } else {
        account.awaits_mirror = true;
        provisioner_.request(
            ring_bytes(offer.slots), 0,
            [this, name = channel.name(), id = bound->id(), offer](std::unique_ptr<Slab>& slab) {
                on_mirror(name, id, offer, slab);
            });
    }
    return true;
}

void Rings::on_mirror(ProcessName name, uint64_t link_id, const RingOffer& offer,
                      std::unique_ptr<Slab>& slab) {
    Channel* channel = channels_.find(name);
    if (!channel || channel->ring_account().newest_offer != offer.seed ||
        !std::exchange(channel->ring_account().awaits_mirror, false))
        return;
    Sender& sender = channel->sender();
    if (slab && sender.link() && sender.link()->id() == link_id && sender.can_afford(offer)) {
        sender.attach_ring(offer, std::move(slab));
    } else {
        give_back(*channel, offer.seed, !slab);
    }
    channel->pump();
}

void Rings::on_recall(Channel& channel, uint64_t seed) {
    Sender& sender = channel.sender();
    if (seed == sender.ring_seed()) {
        sender.retire_ring();
        if (!sender.all_acknowledged()) channel.notices().solicit(set_.closing());
        return;
    }
    Channel::RingAccount& account = channel.ring_account();
    note_seed(account, seed);
    if (seed == account.newest_offer) account.awaits_mirror = false;
    give_back(channel, seed, false);
}

}  // namespace openib
