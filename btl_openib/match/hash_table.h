// Intrusive lists, and a hash table of them that keeps equal keys in order of insertion.
#pragma once

#include <cstddef>
#include <memory>

#include "btl_openib/match/wire.h"

namespace openib::match {

// A place in a circular list, or the list itself. `next` is null while it is in none.
struct ListNode {
    ListNode* next;
    ListNode* previous;

    bool linked() const { return next != nullptr; }
    void make_empty_list() { next = previous = this; }

    void append(ListNode& item) {
        item.next = this;
        item.previous = previous;
        previous->next = &item;
        previous = &item;
    }

    void unlink() {
        previous->next = next;
        next->previous = previous;
        next = nullptr;
    }
};

// `KeyOf` gives the Envelope of a ListNode. The table does not own its items.
template <class KeyOf>
class HashTable {
public:
    explicit HashTable(KeyOf key_of = {}) : key_of_(key_of) { rebuild(kFewestBuckets); }

    size_t size() const { return size_; }

    void insert(ListNode& item, const Envelope& key) {
        bucket_of(key).append(item);
        if (++size_ > mask_) [[unlikely]]
            rebuild((mask_ + 1) * 4);
    }

    void erase(ListNode& item) {
        item.unlink();
        --size_;
    }

    // Gives back the buckets of a table that was deep and is empty.
    void shrink() {
        if (size_ == 0 && mask_ >= kMostIdleBuckets) rebuild(kFewestBuckets);
    }

    // The earliest with exactly this key, or null.
    [[gnu::always_inline]] ListNode* find(const Envelope& key) const {
        const ListNode& bucket = bucket_of(key);
        for (ListNode* item = bucket.next; item != &bucket; item = item->next) {
            if (key_of_(*item) == key) [[likely]]
                return item;
        }
        return nullptr;
    }

private:
    friend struct StatusTables;

    static constexpr size_t kFewestBuckets = 256;
    static constexpr size_t kMostIdleBuckets = 65536;

    // Runs of 16 tags get neighbouring buckets, which spares cache misses in a deep queue.
    [[gnu::always_inline]] ListNode& bucket_of(const Envelope& key) const {
        constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
        const auto tag = static_cast<uint32_t>(key.tag);
        const uint64_t sender = uint64_t{static_cast<uint32_t>(key.source)} << 32 | key.context;
        return buckets_[(((sender * kOdd + (tag >> 4)) * kOdd >> 32) + tag) & mask_];
    }

    [[gnu::noinline]] void rebuild(size_t count) {
        const size_t old_count = buckets_ ? mask_ + 1 : 0;
        const std::unique_ptr<ListNode[]> old = std::move(buckets_);
        buckets_ = std::make_unique<ListNode[]>(count);
        mask_ = count - 1;
        for (size_t at = 0; at < count; ++at) buckets_[at].make_empty_list();
        for (size_t at = 0; at < old_count; ++at) {
            while (old[at].next != &old[at]) {
                ListNode& item = *old[at].next;
                item.unlink();
                bucket_of(key_of_(item)).append(item);
            }
        }
    }

    size_t size_ = 0;
    size_t mask_ = 0;
    std::unique_ptr<ListNode[]> buckets_;
    [[no_unique_address]] KeyOf key_of_;
};

// Which fields of a pattern are wildcards, as a number below kShapes.
using Shape = unsigned;
inline constexpr Shape kWildSource = 1;
inline constexpr Shape kWildTag = 2;
inline constexpr Shape kShapes = 4;

inline Shape shape_of(const Envelope& pattern) {
    return (pattern.source == kAnySource ? kWildSource : 0) |
           (pattern.tag == kAnyTag ? kWildTag : 0);
}

// The receive pattern of this shape that matches `message`. MPI_ANY_TAG does not match the negative
// tags of collectives, so those are left in place, and the result then equals no such pattern.
inline Envelope pattern_for(Envelope message, Shape shape) {
    if (shape & kWildSource) message.source = kAnySource;
    if ((shape & kWildTag) && message.tag >= 0) message.tag = kAnyTag;
    return message;
}

}  // namespace openib::match
