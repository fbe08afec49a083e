#include "btl_openib/memory/mappings.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <string>

namespace openib {

void for_each_mapping(const std::function<bool(const Mapping&)>& visit) {
    std::ifstream list("/proc/self/maps");
    for (std::string line; std::getline(list, line);) {
        Mapping mapping;
        char sharing = 0;
        uint64_t inode = 0;
        int name_at = 0;
        // NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers
        if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*3c%c %*s %*s %" SCNu64 " %n",
                        &mapping.range.begin, &mapping.range.end, &sharing, &inode, &name_at) != 4)
            return;
        const std::string_view name = std::string_view(line).substr(name_at);
        mapping.is_private_anonymous = sharing == 'p' && (inode == 0 || name == "/dev/zero" ||
                                                          name == "/anon_hugepage (deleted)");
        mapping.is_heap = name == "[heap]";
        if (!visit(mapping)) return;
    }
}

std::vector<Mapping> PrivateMemory::mappings_of(AddressRange pages) {
    if (is_refused(pages)) return {};
    std::vector<Mapping> found;
    uintptr_t covered = pages.begin;
    for_each_mapping([&](const Mapping& mapping) {
        if (mapping.range.end <= covered) return true;
        if (mapping.range.begin > covered) return false;
        if (!mapping.is_private_anonymous) {
            refuse(mapping.range);
            return false;
        }
        found.push_back(mapping);
        covered = mapping.range.end;
        return covered < pages.end;
    });
    if (covered < pages.end) found.clear();
    return found;
}

void PrivateMemory::refuse(AddressRange range) {
    const std::lock_guard hold(mutex_);
    refusals_.at(refused_++ % refusals_.size()) = {range,
                                                   Clock::now() + std::chrono::milliseconds(100)};
}

bool PrivateMemory::is_refused(AddressRange pages) {
    const Time now = Clock::now();
    const std::lock_guard hold(mutex_);
    return std::ranges::any_of(refusals_, [&](const Refusal& refusal) {
        return now < refusal.until && pages.begin < refusal.range.end &&
               refusal.range.begin < pages.end;
    });
}

}  // namespace openib
