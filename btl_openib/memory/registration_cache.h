// Registrations of the application's buffers. One of host memory is kept for reuse only while
// MemoryEvents vouches for its pages, or while they are our own. GPU memory has an instance of its
// own, whose user registers the pages and vouches for them.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "btl_openib/base/host.h"
#include "btl_openib/memory/fork_notice.h"
#include "btl_openib/memory/memory_events.h"
#include "btl_openib/memory/registration.h"

namespace openib {

// What a peer needs to reach a region. It travels as plain bytes.
struct RemoteKey {
    KeyPerDevice keys{};
    uint64_t atomic_token = 0;  // names the region in software atomics; 0 allows none
    // These are for gpu/. With a ticket there are no keys, and the owner has to lend the bytes.
    uint32_t staging_ticket = 0;
    uint16_t staging_kib = 0;  // the most that it lends at a time
    uint8_t on_gpu = 0;
    DeviceSet far_devices = 0;  // they should carry it only if no other can
};

struct Region {
    RemoteKey remote;  // first, because Open MPI sends the start of a handle to the peer
    const KeyPerDevice* local_keys = nullptr;
};

// When memory is worth a registration.
enum class Need : uint8_t {
    kAlways,
    kOrCopy,  // unless it could not be kept, and a copy would cost less
    kAhead,   // only if it can be kept: it spans buffers that are asked for next, and their gaps
};

// Thread safe. Only key_for_atomic() may be called under the data lock.
class RegistrationCache {
public:
    struct Limits {
        bool keep_idle = true;
        size_t idle_bytes = 0;
        size_t total_bytes = 0;
        size_t regions = SIZE_MAX;  // the rest of the adapter's are for the engine's buffers
        size_t idle_regions = 4096;
    };

    // What a registration allows, or is wanted for.
    struct Terms {
        bool covers(const Terms& wanted) const {
            return pages.contains(wanted.pages) && (wanted.rights & ~rights) == 0 &&
                   (wanted.devices & ~devices) == 0 && allocation_id == wanted.allocation_id;
        }

        AddressRange pages;
        Rights rights = 0;
        DeviceSet devices = 0;
        uint64_t allocation_id = 0;  // of GPU memory
    };

    // What an idle registration counts against Limits::idle_bytes.
    enum class Charge : uint8_t {
        kPages,
        kAllocation,  // all of it, once for all its registrations
        kNotKept,     // it is dropped at its last release
    };

    RegistrationCache(Registrar& registrar, MemoryEvents& events, Limits limits,
                      Counters& counters);
    RegistrationCache(const RegistrationCache&) = delete;
    RegistrationCache& operator=(const RegistrationCache&) = delete;
    ~RegistrationCache();

    // Null when the buffer cannot be registered even after evicting; the caller then copies.
    Region* acquire(const void* address, size_t size, Rights rights,
                    DeviceSet devices = kAllDevices, Need need = Need::kAlways);
    void release(Region* region);

    // In place of acquire(), for GPU memory: a registration that is cached, or null; and after
    // that, one that the caller has made.
    Region* reuse(const Terms& wanted);
    Region* adopt(const Terms& terms, std::unique_ptr<Registration> registration, RemoteKey key,
                  const Allocation& allocation, Charge charge);
    // Those with Charge::kAllocation that have a registration, by id.
    std::map<uint64_t, Allocation> charged_allocations();
    // A registration that is in use goes when it is released. `is_freed` runs under the lock.
    void forget_allocations(const std::function<bool(const Allocation&)>& is_freed);

    // The caller has allocated this memory, and will disown() it before giving it back.
    void own(const void* address, size_t size);
    // Does nothing unless own() was given that address.
    void disown(const void* address);

    // Registers memory of the engine's own, evicting to make room. Null, with errno set, if in
    // vain.
    std::unique_ptr<Registration> pin_evicting(void* address, size_t size, Rights rights);

    // The key of the word at `address`, if a peer that shows `token` may apply an atomic to it.
    std::optional<RemoteKey> key_for_atomic(uint64_t token, uint64_t address);

    // Unpins pages that the application has given back. For several times a second.
    void drop_released();

    // Makes room for a queue. False if nothing was idle.
    bool evict_idle() { return evict(SIZE_MAX); }
    // What is cached lacks the keys of an adapter that has just come into use.
    void forget_all() { releases_.mark_all(); }

private:
    struct Entry;
    struct Index;  // finds entries by address
    using Entries = std::list<Entry>;
    using Lock = std::unique_lock<std::mutex>;

    struct Entry : Region, Terms {
        void complete(std::unique_ptr<Registration> made);

        unsigned users = 1;
        bool indexed = false;  // otherwise it is never reused
        bool own = false;      // then `watched` needs no check
        Charge charge = Charge::kPages;
        std::vector<AddressRange> watched;
        Allocation allocation;
        std::unique_ptr<Registration> registration;  // null while it is being made
        Entries::iterator place;                     // in busy_ or idle_
    };

    Region* add(const Terms& wanted, Need need);
    Entry* reserve(const Terms& wanted, std::vector<AddressRange> watched);
    template <class Pin>
    std::unique_ptr<Registration> evict_until(Pin pin);
    bool evict(size_t most);
    // Unlocks, and then deregisters what has been retired.
    void unlock_and_sweep(Lock& hold);

    // These need the lock.
    bool is_own(AddressRange pages) const;
    Entry& insert(const Terms& terms, bool reusable);
    size_t charge_of(const Entry& entry, bool becomes_idle);
    void apply_releases();
    void thin_out_around(const Entry& newest);
    void forget(Entry& entry);
    void unindex(Entry& entry);
    bool evict_oldest();
    void retire(Entry& idle);

    Registrar& registrar_;
    MemoryEvents& events_;
    const Limits limits_;
    Counters& counters_;
    std::mutex mutex_;  // never held across a verb, or a call of events_
    Entries busy_;
    Entries idle_;     // least recently used first
    Entries retired_;  // no longer counted, and yet to be deregistered
    const std::unique_ptr<Index> index_;
    std::map<uint64_t, unsigned> idle_siblings_;     // with Charge::kAllocation, by its id
    std::map<uintptr_t, uintptr_t> own_;             // the end of each block, by its address
    SpinLock tokens_lock_;                           // never held across a verb
    std::unordered_map<uint64_t, Entry*> by_token_;  // the entries in use that allow atomics
    size_t idle_bytes_ = 0;
    size_t total_bytes_ = 0;
    ReleaseLog releases_;
    ForkNotice fork_notice_;
};

}  // namespace openib
