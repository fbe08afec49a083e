// The process's mappings, as /proc/self/maps lists them.
#pragma once

#include <array>
#include <functional>
#include <mutex>

#include "btl_openib/base/clock.h"
#include "btl_openib/memory/memory_events.h"

namespace openib {

struct Mapping {
    AddressRange range;
    // Only this process can take such pages away. Those of a file or of shared memory go without
    // notice when any process cuts it short.
    bool is_private_anonymous = false;
    bool is_heap = false;
};

// In the order of their addresses, until `visit` gives false. Visits none if /proc is missing.
void for_each_mapping(const std::function<bool(const Mapping&)>& visit);

// Thread safe.
class PrivateMemory {
public:
    // The mappings that hold `pages`, or none unless all of those are private and anonymous.
    std::vector<Mapping> mappings_of(AddressRange pages);
    // mappings_of() gives nothing in this range for a while.
    void refuse(AddressRange range);

private:
    // Reading the list costs more than a registration, so the last refusals stand for a while.
    struct Refusal {
        AddressRange range;
        Time until;
    };

    bool is_refused(AddressRange pages);

    std::mutex mutex_;
    std::array<Refusal, 16> refusals_{};
    size_t refused_ = 0;
};

}  // namespace openib
