#include "btl_openib/peers/link_slots.h"

#include <algorithm>

namespace openib {

LinkSlots::LinkSlots(Domain& domain) : domain_(domain), cap_(domain.budget.link_cap) {
    domain.counters.link_cap = cap_;
}

uint32_t LinkSlots::spare() const {
    const uint32_t reserve = std::max(cap_ / 8, 1U);
    return line_.empty() ? free() - std::min(free(), reserve) : 0;
}

LinkSlot LinkSlots::take(bool for_attempt) {
    ++used_;
    open_attempts_ += for_attempt;
    last_was_attempt_ = for_attempt;
    return {this, [](LinkSlots* slots) {
                --slots->used_;
                slots->domain_.work.bell().ring();
                slots->domain_.control.wake();
            }};
}

uint32_t LinkSlots::shortfall(uint32_t waiting_requests, uint32_t closing_links) {
    std::erase_if(leaving_, [](const auto& slot) { return slot.expired(); });
    const uint32_t going = closing_links + leaving_.size();
    const uint32_t wanted = used_ + std::min(attempts_wanted() + waiting_requests, cap_ / 2);
    const uint32_t excess =
        std::max<uint32_t>(wanted - std::min(wanted, cap_), std::exchange(must_shed_, false));
    return excess - std::min(excess, going);
}

void LinkSlots::note_leaving(std::weak_ptr<void> slot) {
    std::erase_if(leaving_, [](const auto& other) { return other.expired(); });
    leaving_.push_back(std::move(slot));
}

void LinkSlots::on_limit(Time now) {
    set_cap(std::clamp(used_.load(), kFewestLinks, cap_), now);
    must_shed_ = true;
    domain_.work.wake();
}

void LinkSlots::recover_cap(Time now) {
    if (cap_ < domain_.budget.link_cap && now - cap_set_at_ > 10 * domain_.timeouts.attempt)
        set_cap(cap_ + 1, now);
}

void LinkSlots::set_cap(uint32_t cap, Time now) {
    domain_.counters.link_cap = cap_ = cap;
    cap_set_at_ = now;
}

}  // namespace openib
