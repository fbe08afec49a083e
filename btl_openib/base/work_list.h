// What the progress thread has to look at: soon, or at a deadline. Used under the data lock.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/descriptor.h"

namespace openib {

// The part of a peer that the layers below the engine can put on the list.
class WorkItem {
public:
    bool is_waiting() const { return listed_ || place_ != kNowhere; }

private:
    friend class WorkList;
    static constexpr uint32_t kNowhere = UINT32_MAX;

    uint32_t place_ = kNowhere;  // in the heap of deadlines
    bool listed_ = false;
};

class WorkList {
public:
    // For work that the application will probably finish itself, if it stays in MPI.
    void add(WorkItem& item) {
        if (item.listed_) return;
        item.listed_ = true;
        listed_.push_back(&item);
        rouse();
    }

    // Has the progress thread look within a few milliseconds.
    void rouse() {
        if (std::exchange(asleep_, false)) bell_.ring();
    }

    void add_urgent(WorkItem& item) {
        add(item);
        wake();
    }

    void wake() {
        if (!std::exchange(rung_, true)) bell_.ring();
    }

    // Any thread may ring it, with or without the lock.
    const Bell& bell() const { return bell_; }

    // The rest is the progress thread's.
    bool empty() const { return listed_.empty(); }
    void set_asleep(bool asleep) { asleep_ = asleep; }
    void on_woken() { rung_ = false; }
    Time next_deadline() const { return heap_.empty() ? kNever : heap_.front().due; }

    // The listed items and those that are due. Each counts as listed until unlist() is called.
    std::vector<WorkItem*> take(Time now);
    static void unlist(WorkItem& item) { item.listed_ = false; }
    // Replaces the item's deadline. kNever leaves it with none.
    void set_deadline(WorkItem& item, Time due);

private:
    struct Deadline {
        Time due;
        WorkItem* item;
    };

    void remove_deadline(WorkItem& item);
    void sift(size_t place, Deadline deadline);

    std::vector<WorkItem*> listed_;
    std::vector<Deadline> heap_;
    Bell bell_;
    bool asleep_ = true;  // the progress thread will not look again soon unless the bell rings
    bool rung_ = false;
};

}  // namespace openib
