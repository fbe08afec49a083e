#include "btl_openib/memory/registration_cache.h"

#include <algorithm>
#include <boost/container/flat_set.hpp>
#include <boost/icl/interval_map.hpp>
#include <utility>

#include "btl_openib/base/bytes.h"

namespace openib {
namespace {

// Registering and deregistering take tens of microseconds, in which this much can be copied.
constexpr size_t kLeastWorthOneUse = size_t{128} << 10;

AddressRange pages_of(uintptr_t address, size_t size) {
    return AddressRange{address, address + std::max<size_t>(size, 1)}.widened(page_size());
}

}  // namespace

// Entries may overlap, so each stretch of addresses has the set of those that cover it.
struct RegistrationCache::Index {
    using Set = boost::container::flat_set<Entry*>;
    using Stretch = boost::icl::right_open_interval<uintptr_t>;

    static auto segment_of(Entry& entry) {
        return std::pair(Stretch(entry.pages.begin, entry.pages.end), Set{&entry});
    }
    void add(Entry& entry) { map.add(segment_of(entry)); }
    void remove(Entry& entry) { map.subtract(segment_of(entry)); }

    Entry* find(const Terms& wanted) const {
        const auto found = map.find(wanted.pages.begin);
        if (found == map.end()) return nullptr;
        for (Entry* entry : found->second) {
            if (entry->registration && entry->covers(wanted)) return entry;
        }
        return nullptr;
    }

    std::vector<Entry*> overlapping(AddressRange range) const {
        std::vector<Entry*> all;
        if (range.begin >= range.end) return all;
        for (auto [at, end] = map.equal_range({range.begin, range.end}); at != end; ++at)
            all.insert(all.end(), at->second.begin(), at->second.end());
        std::ranges::sort(all);
        all.erase(std::unique(all.begin(), all.end()), all.end());
        return all;
    }

    boost::icl::interval_map<uintptr_t, Set, boost::icl::partial_absorber, std::less,
                             boost::icl::inplace_plus, boost::icl::inter_section, Stretch>
        map;
};

void RegistrationCache::Entry::complete(std::unique_ptr<Registration> made) {
    remote.keys = made->remote_keys;
    local_keys = &made->local_keys;
    registration = std::move(made);
}

// With libibverbs' fork protection on, a child lacks every page that is still registered. Without
// it, an old kernel moves the parent to new pages at its next write.
RegistrationCache::RegistrationCache(Registrar& registrar, MemoryEvents& events, Limits limits,
                                     Counters& counters)
    : registrar_(registrar),
      events_(events),
      limits_(limits),
      counters_(counters),
      index_(std::make_unique<Index>()),
      fork_notice_([this] {
          forget_all();
          drop_released();
      }) {
    events_.start(releases_);
}

RegistrationCache::~RegistrationCache() { events_.stop(); }

Region* RegistrationCache::acquire(const void* address, size_t size, Rights rights,
                                   DeviceSet devices, Need need) {
    DataLock::forbid("registration");
    const Terms wanted{pages_of(reinterpret_cast<uintptr_t>(address), size), rights,
                       static_cast<DeviceSet>(devices & registrar_.in_use())};
    Region* region = reuse(wanted);
    add_atomically(region ? counters_.cache_hits : counters_.cache_misses, 1);
    if (!region) region = add(wanted, need);
    if (region && region->remote.atomic_token != 0) {
        const std::lock_guard hold_tokens(tokens_lock_);
        by_token_[region->remote.atomic_token] = static_cast<Entry*>(region);
    }
    return region;
}

void RegistrationCache::release(Region* region) {
    auto& entry = *static_cast<Entry*>(region);
    Lock hold(mutex_);
    if (--entry.users != 0) return;
    if (entry.remote.atomic_token != 0) {
        const std::lock_guard hold_tokens(tokens_lock_);
        by_token_.erase(entry.remote.atomic_token);
    }
    idle_.splice(idle_.end(), busy_, entry.place);
    idle_bytes_ += charge_of(entry, true);
    if (!entry.indexed || entry.charge == Charge::kNotKept) retire(entry);
    while (idle_bytes_ > limits_.idle_bytes || idle_.size() > limits_.idle_regions) evict_oldest();
    unlock_and_sweep(hold);
}

Region* RegistrationCache::reuse(const Terms& wanted) {
    Lock hold(mutex_);
    apply_releases();
    Entry* entry = index_->find(wanted);
    if (!entry) return nullptr;
    if (entry->users++ == 0) {
        busy_.splice(busy_.end(), idle_, entry->place);
        idle_bytes_ -= charge_of(*entry, false);
    }
    const auto parts = entry->own ? std::span<AddressRange>() : entry->watched;
    hold.unlock();
    const MemoryEvents::Verdict verdict = events_.check(parts);
    hold.lock();
    apply_releases();
    if (verdict == MemoryEvents::Verdict::kWatched && entry->indexed) return entry;
    if (verdict == MemoryEvents::Verdict::kLost) unindex(*entry);
    hold.unlock();
    release(entry);
    return nullptr;
}

Region* RegistrationCache::add(const Terms& wanted, Need need) {
    // Our own memory is watched too where that is possible, in case the program discards it.
    std::vector<AddressRange> watched;
    if (limits_.keep_idle) watched = events_.watch(wanted.pages);
    Lock hold(mutex_);
    const bool keeps = !watched.empty() || is_own(wanted.pages);
    hold.unlock();
    const auto spans_a_discard = [&] {
        return need == Need::kAhead && events_.may_be_discarding();
    };
    if (spans_a_discard() || (!keeps && need == Need::kAhead) ||
        (!keeps && need == Need::kOrCopy && wanted.pages.size() <= kLeastWorthOneUse))
        return nullptr;

    Entry* entry = reserve(wanted, std::move(watched));
    auto registration = !entry ? nullptr : evict_until([&] {
        return registrar_.pin(reinterpret_cast<void*>(wanted.pages.begin), wanted.pages.size(),
                              wanted.rights, wanted.devices);
    });
    if (!registration) add_atomically(counters_.registration_failures, 1);
    if (!entry) return nullptr;

    const bool usable = registration && !spans_a_discard();
    hold.lock();
    if (!usable) {
        unindex(*entry);
        hold.unlock();
        release(entry);
        return nullptr;
    }
    entry->complete(std::move(registration));
    if (entry->indexed) thin_out_around(*entry);
    unlock_and_sweep(hold);
    return entry;
}

// A buffer that grows or slides would leave thousands of entries on the same pages, and the index's
// cost grows with the square of that depth.
void RegistrationCache::thin_out_around(const Entry& newest) {
    constexpr size_t kMostAtAnAddress = 32;
    for (Entry* other : index_->overlapping(newest.pages)) {
        if (other != &newest && newest.covers(*other)) forget(*other);
    }
    for (const uintptr_t edge : {newest.pages.begin, newest.pages.end - 1}) {
        const std::vector<Entry*> there = index_->overlapping({edge, edge + 1});
        if (there.size() > kMostAtAnAddress) forget(*there[there[0] == &newest ? 1 : 0]);
    }
}

Region* RegistrationCache::adopt(const Terms& terms, std::unique_ptr<Registration> registration,
                                 RemoteKey key, const Allocation& allocation, Charge charge) {
    const std::lock_guard hold(mutex_);
    Entry& entry = insert(terms, true);
    entry.remote = key;
    entry.allocation = allocation;
    entry.charge = charge;
    entry.complete(std::move(registration));
    return &entry;
}

std::map<uint64_t, Allocation> RegistrationCache::charged_allocations() {
    std::map<uint64_t, Allocation> all;
    const std::lock_guard hold(mutex_);
    for (const Entry* entry : index_->overlapping({0, UINTPTR_MAX})) {
        if (entry->charge == Charge::kAllocation)
            all.emplace(entry->allocation.id, entry->allocation);
    }
    return all;
}

void RegistrationCache::forget_allocations(const std::function<bool(const Allocation&)>& is_freed) {
    Lock hold(mutex_);
    for (Entry* entry : index_->overlapping({0, UINTPTR_MAX})) {
        if (is_freed(entry->allocation)) forget(*entry);
    }
    unlock_and_sweep(hold);
}

// The entry is in the index before its pages are pinned, so that no release can pass it by.
RegistrationCache::Entry* RegistrationCache::reserve(const Terms& wanted,
                                                     std::vector<AddressRange> watched) {
    const uint64_t token = wanted.rights & kRemoteAtomic ? random_word() | 1 : 0;
    const size_t size = wanted.pages.size();
    Lock hold(mutex_);
    apply_releases();
    if (size > limits_.total_bytes - (total_bytes_ - idle_bytes_)) return nullptr;
    while (size > limits_.total_bytes - total_bytes_) evict_oldest();
    if (busy_.size() + idle_.size() >= limits_.regions && !evict_oldest()) return nullptr;

    const bool own = is_own(wanted.pages);
    Entry& entry = insert(wanted, own || !watched.empty());
    entry.own = own;
    entry.watched = std::move(watched);
    entry.remote.atomic_token = token;
    unlock_and_sweep(hold);
    return &entry;
}

void RegistrationCache::own(const void* address, size_t size) {
    if (!limits_.keep_idle) return;
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard hold(mutex_);
    own_[begin] = begin + size;
}

void RegistrationCache::disown(const void* address) {
    Lock hold(mutex_);
    const auto block = own_.extract(reinterpret_cast<uintptr_t>(address));
    if (!block) return;
    for (Entry* entry : index_->overlapping(pages_of(block.key(), block.mapped() - block.key()))) {
        entry->own = false;
        if (entry->watched.empty()) forget(*entry);
    }
    unlock_and_sweep(hold);
}

// A page that a block shares with its neighbours stays for as long as the block does.
bool RegistrationCache::is_own(AddressRange pages) const {
    const auto after = own_.lower_bound(pages.begin + page_size());
    if (after == own_.begin()) return false;
    const auto [begin, end] = *std::prev(after);
    return pages_of(begin, end - begin).contains(pages);
}

std::unique_ptr<Registration> RegistrationCache::pin_evicting(void* address, size_t size,
                                                              Rights rights) {
    return evict_until([&] { return registrar_.pin_own(address, size, rights); });
}

template <class Pin>
std::unique_ptr<Registration> RegistrationCache::evict_until(Pin pin) {
    // Evicting twice as many each time bounds the failed calls, which are slow.
    for (size_t evictions = 1;; evictions *= 2) {
        auto registration = pin();
        const int cause = errno;
        // EFAULT: the pages cannot be pinned at all, however much room there is.
        if (registration || cause == EFAULT || !evict(evictions)) {
            errno = cause;
            return registration;
        }
    }
}

bool RegistrationCache::evict(size_t most) {
    DataLock::forbid("eviction");
    Lock hold(mutex_);
    for (size_t count = 0; count < most && evict_oldest();) ++count;
    const bool any = !retired_.empty();
    unlock_and_sweep(hold);
    return any;
}

std::optional<RemoteKey> RegistrationCache::key_for_atomic(uint64_t token, uint64_t address) {
    const std::lock_guard hold(tokens_lock_);
    const auto found = by_token_.find(token);
    if (found == by_token_.end()) return std::nullopt;
    const Entry& entry = *found->second;
    if (address % sizeof(uint64_t) != 0 || address < entry.pages.begin ||
        address >= entry.pages.end)
        return std::nullopt;
    return entry.remote;
}

void RegistrationCache::drop_released() {
    events_.tend();
    Lock hold(mutex_);
    apply_releases();
    unlock_and_sweep(hold);
}

void RegistrationCache::unlock_and_sweep(Lock& hold) {
    if (retired_.empty()) return hold.unlock();
    const Entries swept = std::exchange(retired_, {});
    hold.unlock();
}

RegistrationCache::Entry& RegistrationCache::insert(const Terms& terms, bool reusable) {
    Entry& entry = busy_.emplace_back();
    static_cast<Terms&>(entry) = terms;
    entry.place = std::prev(busy_.end());
    entry.indexed = reusable;
    if (reusable) index_->add(entry);
    total_bytes_ += terms.pages.size();
    return entry;
}

// An allocation is charged when the first of its entries becomes idle, until the last no longer is.
size_t RegistrationCache::charge_of(const Entry& entry, bool becomes_idle) {
    if (entry.charge != Charge::kAllocation) [[likely]]
        return entry.pages.size();
    unsigned& siblings = idle_siblings_[entry.allocation_id];
    if ((becomes_idle ? siblings++ : --siblings) != 0) return 0;
    if (!becomes_idle) idle_siblings_.erase(entry.allocation_id);
    return entry.allocation.size();
}

void RegistrationCache::apply_releases() {
    releases_.drain([this](uintptr_t begin, uintptr_t end) {
        for (Entry* entry : index_->overlapping({begin, end})) forget(*entry);
    });
}

void RegistrationCache::forget(Entry& entry) {
    unindex(entry);
    if (entry.users == 0) retire(entry);
}

void RegistrationCache::unindex(Entry& entry) {
    if (std::exchange(entry.indexed, false)) index_->remove(entry);
}

bool RegistrationCache::evict_oldest() {
    if (idle_.empty()) return false;
    add_atomically(counters_.cache_evictions, 1);
    retire(idle_.front());
    return true;
}

void RegistrationCache::retire(Entry& idle) {
    unindex(idle);
    idle_bytes_ -= charge_of(idle, false);
    total_bytes_ -= idle.pages.size();
    retired_.splice(retired_.end(), idle_, idle.place);
}

}  // namespace openib
