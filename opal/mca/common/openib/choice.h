// Which layer of openib carries a job. It follows from the settings alone, and never from a host's
// adapters, so ranks that have the same settings choose alike.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace openib {

// Open MPI's `pml`, `mtl` or `btl`: the components to use or, after a ^, those to leave out.
struct ComponentList {
    std::string text;
    std::string file;  // empty unless a parameter file set it
};

struct Selection {
    ComponentList pml;
    ComponentList mtl;
    ComponentList btl;
    std::vector<std::string> installed_btls;  // "openib" only if that one is ours
    bool ulfm = false;
    bool mtl_outranks_ob1 = false;  // by mtl_openib_priority
    bool mtl_stands_aside = false;  // likewise
};

struct Choice {
    enum Layer : uint8_t {
        kMtl,
        kBtl,
        kNeither,
        kByPriority,  // openib is one of several candidates, and Open MPI ranks them
    };

    Layer layer = kNeither;
    bool btl_named = false;  // also by leaving out every other network's BTL
    bool mtl_named = false;
    std::string reason;  // to follow "because"

    bool named() const { return btl_named || mtl_named; }
    // Such as: openib's BTL, because pml is "ob1"
    std::string describe() const;
};

Choice choose(const Selection& selection);

}  // namespace openib
