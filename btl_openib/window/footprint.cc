#include "btl_openib/window/footprint.h"

#include <algorithm>

namespace openib::window {

void Footprint::Index::paint(Interval bytes, uint64_t number, uint64_t done) {
    if (bytes.begin >= bytes.end) return;
    if (by_end_.size() >= sweep_at_) {
        std::erase_if(by_end_, [done](const auto& each) { return each.second.number <= done; });
        sweep_at_ = 2 * by_end_.size() + kKeptEntries;
    }
    auto next = by_end_.upper_bound(bytes.begin);
    if (next != by_end_.end() && next->second.begin < bytes.begin)
        by_end_.emplace_hint(next, bytes.begin, next->second);
    while (next != by_end_.end() && next->first <= bytes.end) next = by_end_.erase(next);
    if (next != by_end_.end()) next->second.begin = std::max(next->second.begin, bytes.end);
    by_end_.emplace_hint(next, bytes.end, Stretch{bytes.begin, number});
}

// It erases what it passes, so no two searches pay for the same stretch.
bool Footprint::Index::meets(Interval bytes, uint64_t done) {
    for (auto next = by_end_.upper_bound(bytes.begin);
         next != by_end_.end() && next->second.begin < bytes.end; next = by_end_.erase(next)) {
        if (next->second.number > done) return true;
    }
    return false;
}

// One that wraps around is refused by the target, so its place does not matter.
Footprint::Interval Footprint::hull_of(const Run& run) {
    const uint64_t last = run.address + (run.count - 1) * run.stride;
    return {std::min(run.address, last), std::max(run.address, last) + run.length};
}

template <class Test>
bool Footprint::any_block(const Run& run, Test test) {
    constexpr uint64_t kMostBlocks = 256;
    constexpr uint64_t kShortBlock = 4096;
    if (run.count > kMostBlocks && run.length < kShortBlock) return test(hull_of(run));
    for (uint64_t left = run.count, at = run.address; left != 0; --left, at += run.stride) {
        if (test(Interval{at, at + run.length})) return true;
    }
    return false;
}

void Footprint::list_newest(uint64_t done) {
    if (listed_.size() == listed_.capacity()) make_room(done);
    listed_.push_back(newest_);
    newest_.number = 0;
}

void Footprint::make_room(uint64_t done) {
    constexpr size_t kFewestEntries = 8;
    const auto first_open = std::ranges::upper_bound(listed_, done, {}, &Entry::number);
    in_hulls_ -= std::min<size_t>(in_hulls_, first_open - listed_.begin());
    listed_.erase(listed_.begin(), first_open);
    listed_.reserve(std::max(2 * listed_.size(), kFewestEntries));
}

void Footprint::widen_hulls(uint64_t done) {
    if (last_in_hulls_ <= done) {
        hulls_ = {};
        index_.reset();
    }
    for (; in_hulls_ < listed_.size(); ++in_hulls_) {
        const Entry& entry = listed_[in_hulls_];
        if (entry.number <= done) continue;
        const Interval bytes = hull_of(entry.run);
        Interval& hull = hulls_[entry.writes];
        hull = {std::min(hull.begin, bytes.begin), std::max(hull.end, bytes.end)};
        last_in_hulls_ = entry.number;
    }
}

void Footprint::index_listed(uint64_t done) {
    if (!index_) index_ = std::make_unique<std::array<Index, 2>>();
    for (const Entry& entry : listed_) {
        if (entry.number <= done) continue;
        any_block(entry.run, [&](Interval bytes) {
            (*index_)[entry.writes].paint(bytes, entry.number, done);
            return false;
        });
    }
    listed_.clear();
    in_hulls_ = 0;
}

bool Footprint::conflicts(const Span& where, bool writes, uint64_t done) {
    if (newest_.number > done) list_newest(done);
    widen_hulls(done);
    const Span::Bounds bounds = where.bounds();
    const Interval whole{where.address + static_cast<uint64_t>(bounds.lowest),
                         where.address + static_cast<uint64_t>(bounds.highest)};
    if (!hulls_[1].meets(whole) && !(writes && hulls_[0].meets(whole))) return false;

    index_listed(done);
    const auto is_touched = [&](Interval bytes) {
        return (*index_)[1].meets(bytes, done) || (writes && (*index_)[0].meets(bytes, done));
    };
    if (!is_touched(whole)) return false;
    Cursor cursor(where);
    for (uint64_t left = where.size; left != 0;) {
        const Run run = cursor.take(left);
        if (any_block(run, is_touched)) return true;
        left -= run.length * run.count;
    }
    return false;
}

}  // namespace openib::window
