// Decides what goes to stderr. The ranks of a job on one host share it, so that one bad cable under
// 128 ranks makes no more lines than under one.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "btl_openib/base/descriptor.h"
#include "btl_openib/health/event.h"

namespace openib::health {

// Its calls may block. Each gives the lines to print.
class HostTally {
public:
    using Lines = std::vector<std::string>;

    // If the file cannot be opened, this process keeps a tally of its own.
    HostTally(const std::string& path, Duration interval);

    // No other process had joined.
    bool is_first() const { return is_first_; }

    // The first event of each kind is told at once, and the others summed up once an interval.
    // `next` becomes the time by which to call again, with or without events.
    Lines add(std::span<const Event> events, Time now, Time& next);
    // The total, from the last process to leave or the first to abort.
    Lines leave(bool aborting);

private:
    struct Sum;
    struct Shared;

    void update(const std::function<void(Shared&)>& change);

    Descriptor file_;
    Duration interval_;
    bool is_first_ = false;
};

}  // namespace openib::health
