#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace openib {

// A ring of values that doubles when it is full. Unlike std::deque it allocates nothing while its
// length is steady, and unlike boost::circular_buffer it lets an item be filled in place.
template <class Item>
class Fifo {
public:
    bool empty() const { return first_ == end_; }
    uint32_t size() const { return end_ - first_; }
    Item& operator[](uint32_t index) { return items_[(first_ + index) & (room_ - 1)]; }
    const Item& operator[](uint32_t index) const { return items_[(first_ + index) & (room_ - 1)]; }
    const Item& back() const { return (*this)[size() - 1]; }

    // The new last item has whatever value was there before.
    Item& push() {
        if (size() == room_) [[unlikely]]
            grow();
        return items_[end_++ & (room_ - 1)];
    }
    // The item stays valid until the next push().
    Item& pop() { return items_[first_++ & (room_ - 1)]; }

private:
    [[gnu::noinline]] void grow() {
        if (room_ != 0) std::rotate(items_.begin(), items_.begin() + first_ % room_, items_.end());
        first_ = 0;
        end_ = room_;
        items_.resize(room_ = std::max(2 * room_, 4U));
    }

    std::vector<Item> items_;
    uint32_t room_ = 0;  // a power of two
    uint32_t first_ = 0;
    uint32_t end_ = 0;
};

}  // namespace openib
