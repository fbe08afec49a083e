#include "btl_openib/link/rails.h"

#include <algorithm>

namespace openib {
namespace {

constexpr float kFirstWeight = 1.0F / 8;
constexpr float kLeastWeight = 1.0F / 256;
constexpr double kLate = 1.25;

}  // namespace

std::vector<Link*> rails_of(const Links& links) {
    std::vector<Link*> rails;
    const auto adds_a_rail = [&](const Link& link) {
        return std::ranges::all_of(rails, [&](const Link* rail) {
            return !share_a_port(rail->path(), link.path()) &&
                   is_worth_a_rail(link.remote().megabits, rail->remote().megabits);
        });
    };
    for (Link* link; rails.size() < kMaxRails && (link = fastest_link(links, adds_a_rail));)
        rails.push_back(link);
    return rails;
}

std::vector<Link*> queue_pairs_of(const Links& links, Link& rail) {
    std::vector<Link*> all{&rail};
    for (const auto& link : links) {
        if (all.size() < rail.remote().queue_pairs && link.get() != &rail && link->takes_data() &&
            same_addresses(link->path(), rail.path()))
            all.push_back(link.get());
    }
    return all;
}

std::vector<Link*> useful_links(const Links& links) {
    std::vector<Link*> all;
    for (Link* rail : rails_of(links))
        std::ranges::copy(queue_pairs_of(links, *rail), std::back_inserter(all));
    return all;
}

std::array<size_t, kMaxRails> RailShares::divide(const std::vector<Link*>& rails, size_t size,
                                                 const void* timed) {
    std::array<PathHealth*, kMaxRails> health{};
    std::array<double, kMaxRails> claims{};
    double all_claims = 0;
    for (size_t rail = 0; rail < rails.size(); ++rail) {
        health[rail] = &hosts_.health(rails[rail]->path());
        float& weight = health[rail]->weight;
        if (weight == 0) weight = rail == 0 ? 1 : kFirstWeight;
        all_claims += claims[rail] = double{weight} * rails[rail]->remote().megabits;
    }
    std::array<size_t, kMaxRails> sizes{size};
    for (size_t rail = 1; rail < rails.size(); ++rail) {
        sizes[rail] = static_cast<size_t>(static_cast<double>(size) * claims[rail] / all_claims) &
                      ~(kStripeAlignment - 1);
        sizes[0] -= sizes[rail];
    }
    if (timed && !sample_) {
        sample_ = timed;
        sample_started_ = Clock::now();
        shares_.clear();
        for (size_t rail = 0; rail < rails.size(); ++rail)
            shares_.push_back({rails[rail]->path().local_port, health[rail], sizes[rail], {}});
    }
    return sizes;
}

void RailShares::time_piece(const Link& link, size_t size) {
    Share& share = *std::ranges::find(shares_, link.path().local_port, &Share::local_port);
    share.left -= size;
    if (share.left != 0) return;
    share.took = Clock::now() - sample_started_;
    if (std::ranges::none_of(shares_, &Share::left)) judge();
}

// The measure is the quickest of the rails that have earned the most.
void RailShares::judge() {
    sample_ = nullptr;
    const Share& measure = *std::ranges::min_element(shares_, {}, [](const Share& share) {
        return std::tuple(share.took == Duration{}, -share.health->weight, share.took);
    });
    const double in_time = seconds_of(measure.took);
    for (const Share& share : shares_) {
        PathHealth& health = *share.health;
        const double took = seconds_of(share.took);
        const bool late = took > kLate * in_time;
        health.has_been_late = health.has_been_late || late;
        const double factor = late                   ? std::max(in_time / took, 0.25)
                              : health.has_been_late ? 1.06
                                                     : 2;
        health.weight = std::clamp(static_cast<float>(health.weight * factor), kLeastWeight, 1.0F);
    }
}

}  // namespace openib
