#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "btl_openib/memory/release_log.h"

namespace openib {

struct AddressRange {
    bool contains(const AddressRange& other) const {
        return begin <= other.begin && other.end <= end;
    }
    size_t size() const { return end - begin; }
    // Out to multiples of `step`, a power of two.
    AddressRange widened(uintptr_t step) const {
        return {begin & ~(step - 1), (end + step - 1) & ~(step - 1)};
    }
    AddressRange within(const AddressRange& bounds) const {
        return {std::max(begin, bounds.begin), std::min(end, bounds.end)};
    }

    uintptr_t begin = 0;
    uintptr_t end = 0;
};

// Tells the registration cache when an address gets other pages. This base class sees nothing, and
// so vouches for nothing. All but start() and stop() may be called from any thread.
class MemoryEvents {
public:
    enum class Verdict : uint8_t {
        kWatched,  // every release so far is in the log
        kUnsure,   // another thread is releasing memory just now
        kLost,     // the pages may have gone unseen
    };

    virtual ~MemoryEvents() = default;

    virtual void start(ReleaseLog& /*log*/) {}
    virtual void stop() {}

    // Before whole pages are registered: has their release marked from now on. Gives the parts to
    // pass to check(), or none if it cannot vouch for these pages.
    virtual std::vector<AddressRange> watch(AddressRange /*pages*/) { return {}; }
    // Before each reuse. With no parts it only brings the log up to date.
    virtual Verdict check(std::span<const AddressRange> /*parts*/) { return Verdict::kWatched; }
    // Several times a second.
    virtual void tend() {}
    // A discard is marked before it happens, so pages that nobody is using can still go after that.
    virtual bool may_be_discarding() const { return false; }
};

}  // namespace openib
