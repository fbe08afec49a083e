#include "btl_openib/memory/registration_cache.h"

#include <algorithm>
#include <utility>

#include "btl_openib/base/bytes.h"

namespace openib {
namespace {

constexpr size_t kMaxIdleEntries = 4096;
// Entries may overlap. Giving up the search early costs no more than a registration.
constexpr unsigned kMaxEntriesSearched = 32;
// Registering and deregistering take tens of microseconds, in which this much can be copied.
constexpr size_t kLeastWorthOneUse = size_t{128} << 10;

AddressRange pages_of(uintptr_t address, size_t size) {
    const uintptr_t mask = page_size() - 1;
    return {address & ~mask, (address + std::max<size_t>(size, 1) + mask) & ~mask};
}

}  // namespace

// With libibverbs' fork protection on, a child lacks every page that is still registered. Without
// it, an old kernel moves the parent to new pages at its next write.
RegistrationCache::RegistrationCache(Registrar& registrar, MemoryEvents& events, Limits limits,
                                     Counters& counters)
    : registrar_(registrar),
      events_(events),
      limits_(limits),
      counters_(counters),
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
    const Wanted wanted{pages_of(reinterpret_cast<uintptr_t>(address), size), rights,
                        static_cast<DeviceSet>(devices & registrar_.in_use())};
    Entry* entry = reuse(wanted);
    add_atomically(entry ? counters_.cache_hits : counters_.cache_misses, 1);
    if (!entry) entry = add(wanted, need);
    if (entry && entry->remote.atomic_token != 0) {
        const std::lock_guard hold_tokens(tokens_lock_);
        by_token_[entry->remote.atomic_token] = entry;
    }
    return entry;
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
    idle_bytes_ += entry.pages.size();
    if (!entry.indexed) retire(entry);
    while (idle_bytes_ > limits_.idle_bytes || idle_.size() > kMaxIdleEntries) evict_oldest();
    unlock_and_sweep(hold);
}

RegistrationCache::Entry* RegistrationCache::reuse(const Wanted& wanted) {
    Lock hold(mutex_);
    apply_releases();
    Entry* entry = find(wanted);
    if (!entry) return nullptr;
    if (entry->users++ == 0) {
        busy_.splice(busy_.end(), idle_, entry->place);
        idle_bytes_ -= entry->pages.size();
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

RegistrationCache::Entry* RegistrationCache::add(const Wanted& wanted, Need need) {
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
    entry->remote.keys = registration->remote_keys;
    entry->local_keys = &registration->local_keys;
    entry->registration = std::move(registration);
    return entry;
}

// The entry is in the index before its pages are pinned, so that no release can pass it by.
RegistrationCache::Entry* RegistrationCache::reserve(const Wanted& wanted,
                                                     std::vector<AddressRange> watched) {
    const uint64_t token = wanted.rights & kRemoteAtomic ? random_word() | 1 : 0;
    const size_t size = wanted.pages.size();
    Lock hold(mutex_);
    apply_releases();
    if (size > limits_.total_bytes - (total_bytes_ - idle_bytes_)) return nullptr;
    while (size > limits_.total_bytes - total_bytes_) evict_oldest();
    if (busy_.size() + idle_.size() >= limits_.regions && !evict_oldest()) return nullptr;

    Entry& entry = busy_.emplace_back();
    static_cast<Wanted&>(entry) = wanted;
    entry.place = std::prev(busy_.end());
    entry.own = is_own(wanted.pages);
    entry.watched = std::move(watched);
    entry.remote.atomic_token = token;
    if (entry.own || !entry.watched.empty()) {
        entry.indexed = index_.emplace(wanted.pages.begin, &entry);
        longest_ = std::max(longest_, size);
    }
    total_bytes_ += size;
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
    for_each_overlap(pages_of(block.key(), block.mapped() - block.key()), [this](Entry& entry) {
        entry.own = false;
        if (entry.watched.empty()) forget(entry);
    });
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
    const Entries swept = std::exchange(retired_, {});
    hold.unlock();
}

RegistrationCache::Entry* RegistrationCache::find(const Wanted& wanted) {
    auto at = index_.upper_bound(wanted.pages.begin);
    for (unsigned searched = 0; at != index_.begin() && searched < kMaxEntriesSearched;
         ++searched) {
        Entry* entry = (--at)->second;
        if (entry->registration && entry->pages.contains(wanted.pages) &&
            (wanted.rights & ~entry->rights) == 0 && (wanted.devices & ~entry->devices) == 0)
            return entry;
    }
    return nullptr;
}

template <class Visit>
void RegistrationCache::for_each_overlap(AddressRange pages, Visit visit) {
    auto at = index_.lower_bound(pages.begin - std::min(pages.begin, longest_));
    while (at != index_.end() && at->first < pages.end) {
        Entry& entry = *(at++)->second;
        if (entry.pages.end > pages.begin) visit(entry);
    }
}

void RegistrationCache::apply_releases() {
    releases_.drain([this](uintptr_t begin, uintptr_t end) {
        for_each_overlap({begin, end}, [this](Entry& entry) { forget(entry); });
    });
}

void RegistrationCache::forget(Entry& entry) {
    unindex(entry);
    if (entry.users == 0) retire(entry);
}

void RegistrationCache::unindex(Entry& entry) {
    if (!entry.indexed) return;
    index_.erase(*entry.indexed);
    entry.indexed.reset();
    if (index_.empty()) longest_ = 0;
}

bool RegistrationCache::evict_oldest() {
    if (idle_.empty()) return false;
    add_atomically(counters_.cache_evictions, 1);
    retire(idle_.front());
    return true;
}

void RegistrationCache::retire(Entry& idle) {
    unindex(idle);
    idle_bytes_ -= idle.pages.size();
    total_bytes_ -= idle.pages.size();
    retired_.splice(retired_.end(), idle_, idle.place);
}

}  // namespace openib
