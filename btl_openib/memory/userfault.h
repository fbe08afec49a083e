// A userfaultfd that only reports releases. It watches mappings in write-protect mode with no page
// protected, so no fault ever waits for it. A call that releases watched memory waits until its
// event has been read.
#pragma once

#include "btl_openib/base/descriptor.h"
#include "btl_openib/memory/memory_events.h"

namespace openib {

class Userfault : public Descriptor {
public:
    // Throws Error, saying what would allow one.
    Userfault();

    // Watching a part of a mapping splits it. False if refused, as when another userfaultfd has it.
    bool watch(AddressRange range) const;
    void unwatch(AddressRange range) const;
    // Whether `range` lies in one mapping that some userfaultfd watches. It takes a system call,
    // whose cost does not grow with the range.
    MemoryEvents::Verdict probe(AddressRange range) const;

    // Marks the releases that have been reported, and gives whether one was a discard. It neither
    // waits nor allocates.
    bool read_events(ReleaseLog& log) const;

private:
    bool passes_self_test() const;
};

}  // namespace openib
