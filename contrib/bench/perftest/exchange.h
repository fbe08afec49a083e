// Coordinates the ranks without the network that is under test, which may not join them all.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace openib::perftest {

using Packed = std::vector<uint8_t>;

// All ranks call these two. They go through the launcher's PMIx server, or else through MPI.
void await_all_ranks();
// Gives what each rank in `from` has passed.
std::vector<Packed> exchange(const Packed& own, const std::vector<int>& from);

template <class Item>
Packed pack(const std::vector<Item>& items) {
    static_assert(std::is_trivially_copyable_v<Item>);
    const auto* first = reinterpret_cast<const uint8_t*>(items.data());
    return {first, first + items.size() * sizeof(Item)};
}

template <class Item>
std::vector<Item> unpack(const Packed& bytes) {
    std::vector<Item> items(bytes.size() / sizeof(Item));
    if (!items.empty()) std::memcpy(items.data(), bytes.data(), items.size() * sizeof(Item));
    return items;
}

}  // namespace openib::perftest
