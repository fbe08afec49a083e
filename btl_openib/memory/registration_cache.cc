#include "btl_openib/memory/registration_cache.h"

#include <algorithm>

#include "btl_openib/base/bytes.h"

namespace openib {
namespace {

constexpr size_t kMaxIdleEntries = 4096;
// Entries may overlap. Giving up the search early costs no more than a registration.
constexpr unsigned kMaxEntriesSearched = 32;

}  // namespace

RegistrationCache::RegistrationCache(Registrar& registrar, MemoryEvents& events, Limits limits,
                                     Counters& counters)
    : registrar_(registrar), events_(events), limits_(limits), counters_(counters) {
    releases_.apply_now = [this] { drop_released(); };
    limits_.keep_idle = limits_.keep_idle && events_.watch(releases_);
}

RegistrationCache::~RegistrationCache() {
    if (limits_.keep_idle) events_.unwatch();
}

Region* RegistrationCache::acquire(const void* address, size_t size, Rights rights,
                                   DeviceSet devices) {
    const uintptr_t page_mask = page_size() - 1;
    const auto first = reinterpret_cast<uintptr_t>(address);
    const uintptr_t begin = first & ~page_mask;
    const uintptr_t end = (first + std::max<size_t>(size, 1) + page_mask) & ~page_mask;

    DataLock::forbid("registration");
    const std::lock_guard hold(mutex_);
    if (limits_.keep_idle && !events_.catch_up()) {
        limits_.keep_idle = false;
        events_.unwatch();
        releases_.mark_all();
    }
    apply_releases();
    devices &= registrar_.in_use();
    Entry* entry = find(begin, end, rights, devices);
    if (entry) {
        add_atomically(counters_.cache_hits, 1);
        if (entry->users == 0) {
            busy_.splice(busy_.end(), idle_, entry->place);
            idle_bytes_ -= entry->end - entry->begin;
        }
    } else {
        add_atomically(counters_.cache_misses, 1);
        entry = add(begin, end, rights, devices);
        if (!entry) {
            add_atomically(counters_.registration_failures, 1);
            return nullptr;
        }
    }
    if (entry->users++ == 0 && entry->remote.atomic_token != 0) {
        const std::lock_guard hold_tokens(tokens_lock_);
        by_token_[entry->remote.atomic_token] = entry;
    }
    return entry;
}

void RegistrationCache::release(Region* region) {
    auto& entry = *static_cast<Entry*>(region);
    const std::lock_guard hold(mutex_);
    if (--entry.users != 0) return;
    if (entry.remote.atomic_token != 0) {
        const std::lock_guard hold_tokens(tokens_lock_);
        by_token_.erase(entry.remote.atomic_token);
    }
    idle_.splice(idle_.end(), busy_, entry.place);
    idle_bytes_ += entry.end - entry.begin;
    if (!entry.indexed) destroy_idle(entry);
    while (idle_bytes_ > limits_.idle_bytes || idle_.size() > kMaxIdleEntries) evict_oldest();
}

std::unique_ptr<Registration> RegistrationCache::pin_evicting(void* address, size_t size,
                                                              Rights rights) {
    DataLock::forbid("registration");
    if (auto registration = registrar_.pin_own(address, size, rights)) return registration;
    const std::lock_guard hold(mutex_);
    return evict_until([&] { return registrar_.pin_own(address, size, rights); });
}

bool RegistrationCache::evict_idle() {
    DataLock::forbid("eviction");
    const std::lock_guard hold(mutex_);
    const bool any = !idle_.empty();
    while (evict_oldest()) continue;
    return any;
}

std::optional<RemoteKey> RegistrationCache::key_for_atomic(uint64_t token, uint64_t address) {
    const std::lock_guard hold(tokens_lock_);
    const auto found = by_token_.find(token);
    if (found == by_token_.end()) return std::nullopt;
    const Entry& entry = *found->second;
    if (address % sizeof(uint64_t) != 0 || address < entry.begin || address >= entry.end)
        return std::nullopt;
    return entry.remote;
}

void RegistrationCache::drop_released() {
    // Another thread may be in a long registration, and will apply the releases itself.
    const std::unique_lock hold(mutex_, std::try_to_lock);
    if (hold) apply_releases();
}

RegistrationCache::Entry* RegistrationCache::find(uintptr_t begin, uintptr_t end, Rights rights,
                                                  DeviceSet devices) {
    auto at = index_.upper_bound(begin);
    for (unsigned searched = 0; at != index_.begin() && searched < kMaxEntriesSearched;
         ++searched) {
        Entry* entry = (--at)->second;
        if (entry->end >= end && (rights & ~entry->rights) == 0 && (devices & ~entry->devices) == 0)
            return entry;
    }
    return nullptr;
}

RegistrationCache::Entry* RegistrationCache::add(uintptr_t begin, uintptr_t end, Rights rights,
                                                 DeviceSet devices) {
    const size_t size = end - begin;
    if (size > limits_.total_bytes - (total_bytes_ - idle_bytes_)) return nullptr;
    while (size > limits_.total_bytes - total_bytes_) evict_oldest();
    if (busy_.size() + idle_.size() >= limits_.regions && !evict_oldest()) return nullptr;
    auto registration = evict_until(
        [&] { return registrar_.pin(reinterpret_cast<void*>(begin), size, rights, devices); });
    if (!registration) return nullptr;

    Entry& entry = busy_.emplace_back();
    entry.place = std::prev(busy_.end());
    entry.begin = begin;
    entry.end = end;
    entry.rights = rights;
    entry.devices = devices;
    entry.remote.keys = registration->remote_keys;
    entry.local_keys = &registration->local_keys;
    entry.registration = std::move(registration);
    if (rights & kRemoteAtomic) entry.remote.atomic_token = random_word() | 1;
    if (limits_.keep_idle) {
        entry.indexed = index_.emplace(begin, &entry);
        longest_ = std::max(longest_, size);
    }
    total_bytes_ += size;
    return &entry;
}

template <class Pin>
std::unique_ptr<Registration> RegistrationCache::evict_until(Pin pin) {
    // Evicting twice as many each time bounds the failed calls, which are slow.
    for (size_t evictions = 1;; evictions *= 2) {
        auto registration = pin();
        // EFAULT: the pages cannot be pinned at all, however much room there is.
        if (registration || errno == EFAULT || idle_.empty()) return registration;
        for (size_t count = 0; count < evictions && evict_oldest();) ++count;
    }
}

void RegistrationCache::apply_releases() {
    releases_.drain([this](uintptr_t begin, uintptr_t end) {
        auto at = index_.lower_bound(begin - std::min(begin, longest_));
        while (at != index_.end() && at->first < end) {
            Entry& entry = *(at++)->second;
            if (entry.end <= begin) continue;
            unindex(entry);
            if (entry.users == 0) destroy_idle(entry);
        }
    });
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
    destroy_idle(idle_.front());
    return true;
}

void RegistrationCache::destroy_idle(Entry& entry) {
    unindex(entry);
    idle_bytes_ -= entry.end - entry.begin;
    total_bytes_ -= entry.end - entry.begin;
    idle_.erase(entry.place);
}

}  // namespace openib
