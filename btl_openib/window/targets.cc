#include "btl_openib/window/targets.h"

namespace openib::window {

Targets::Targets(Engine& engine, Runner& runner, const Setup& setup, Exposure& own)
    : engine_(engine),
      runner_(runner),
      setup_(setup),
      own_(own),
      by_rank_(static_cast<Target**>(std::calloc(setup.ranks, sizeof(Target*))), std::free) {
    if (!by_rank_) throw std::bad_alloc();
}

Targets::~Targets() {
    for (const auto& target : all_) {
        if (target->peer) engine_.release(*target->peer);
    }
}

Target& Targets::add(uint32_t rank) {
    auto target = std::make_unique<Target>();
    target->rank = rank;
    const auto neighbour = std::ranges::lower_bound(setup_.neighbours, rank, {}, &Neighbour::rank);
    if (rank == setup_.rank) {
        target->direct = &own_;
        target->memory = {.size = setup_.size, .unit = setup_.unit, .key = {}};
    } else if (neighbour != setup_.neighbours.end() && neighbour->rank == rank) {
        neighbours_.push_back(
            std::make_unique<Exposure>(neighbour->base, neighbour->size, *neighbour->state));
        target->direct = neighbours_.back().get();
        target->neighbour = &*neighbour;
        target->memory = {.size = neighbour->size, .unit = neighbour->unit, .key = {}};
    }
    if (!descriptors.empty()) target->memory = descriptors[rank];
    // The adapter's atomics need the key even of memory that is mapped here.
    const bool needs_peer = !target->direct || setup_.adapter_atomics;
    target->described = !needs_peer || !descriptors.empty() || setup_.dynamic;
    if (needs_peer) reach(*target);

    if (!by_rank_[rank]) {
        by_rank_[rank] = all_.push_back(std::move(target)).get();
    } else if (target->peer) {
        engine_.release(*target->peer);  // another thread was quicker
    }
    return *by_rank_[rank];
}

void Targets::reach(Target& target) {
    if (target.peer || target.lost) return;
    lock.unlock();
    Peer* peer = runner_.reach(target.rank);
    lock.lock();
    if (peer && target.peer) engine_.release(*peer);
    if (peer) target.peer = peer;
    target.lost = !target.peer;
}

void Targets::forget_idle() {
    std::erase_if(active, [](Target* target) {
        if (!target->idle()) return false;
        target->active = false;
        target->requested.shrink();
        target->transferred.shrink();
        target->touched_by_shorts.shrink();
        return true;
    });
}

}  // namespace openib::window
