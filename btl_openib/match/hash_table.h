// A hash table that keeps equal keys in order of insertion, which Boost.Intrusive's does not.
#pragma once

#include "btl_openib/match/list.h"
#include "btl_openib/match/wire.h"
#include "btl_openib/status/board.h"

namespace openib::match {

// `KeyOf` gives the Envelope of an Item, which is a Hook<>. The table does not own its items.
template <class Item, class KeyOf>
class HashTable {
public:
    explicit HashTable(KeyOf key_of = {}) : key_of_(key_of) { rebuild(kFewestBuckets); }

    size_t size() const { return size_; }

    void insert(Item& item, const Envelope& key) {
        bucket_of(key).push_back(item);
        if (++size_ > mask_) [[unlikely]]
            rebuild((mask_ + 1) * 4);
    }

    void erase(Item& item) {
        item.unlink();
        --size_;
    }

    // Gives back the buckets of a table that was deep and is empty.
    void shrink() {
        if (size_ == 0 && mask_ >= kMostIdleBuckets) rebuild(kFewestBuckets);
    }

    // The earliest with exactly this key, or null.
    [[gnu::always_inline]] Item* find(const Envelope& key) const {
        for (Item& item : bucket_of(key)) {
            if (key_of_(item) == key) [[likely]]
                return &item;
        }
        return nullptr;
    }

    static status::Place<Item> items(const status::Place<HashTable>& table) {
        return each(each(table / &HashTable::buckets_));
    }

private:
    static constexpr size_t kFewestBuckets = 256;
    static constexpr size_t kMostIdleBuckets = 65536;

    // Runs of 16 tags get neighbouring buckets, which spares cache misses in a deep queue.
    [[gnu::always_inline]] List<Item>& bucket_of(const Envelope& key) const {
        constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
        const auto tag = static_cast<uint32_t>(key.tag);
        const uint64_t sender = uint64_t{static_cast<uint32_t>(key.source)} << 32 | key.context;
        return buckets_[(((sender * kOdd + (tag >> 4)) * kOdd >> 32) + tag) & mask_];
    }

    [[gnu::noinline]] void rebuild(size_t count) {
        std::vector<List<Item>> other(count);
        buckets_.edit([&](auto& buckets) { buckets.swap(other); });
        mask_ = count - 1;
        for (List<Item>& old : other)
            old.clear_and_dispose(
                [this](Item* item) { bucket_of(key_of_(*item)).push_back(*item); });
    }

    size_t size_ = 0;
    size_t mask_ = 0;
    status::Rows<List<Item>> buckets_;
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
