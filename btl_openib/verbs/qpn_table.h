// Finds what belongs to a queue pair's number, without the division of std::unordered_map.
#pragma once

#include <array>
#include <cstdint>
#include <forward_list>
#include <utility>

namespace openib {

template <class Value>
class QpnTable {
public:
    Value* find(uint32_t qpn) const {
        for (const auto& [number, value] : buckets_[qpn % kBuckets]) {
            if (number == qpn) [[likely]]
                return value;
        }
        return nullptr;
    }

    void set(uint32_t qpn, Value& value) {
        erase(qpn);
        buckets_[qpn % kBuckets].emplace_front(qpn, &value);
    }

    void erase(uint32_t qpn) {
        buckets_[qpn % kBuckets].remove_if([qpn](const auto& entry) { return entry.first == qpn; });
    }

private:
    static constexpr uint32_t kBuckets = 256;

    std::array<std::forward_list<std::pair<uint32_t, Value*>>, kBuckets> buckets_;
};

}  // namespace openib
