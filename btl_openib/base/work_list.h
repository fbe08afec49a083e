// The peers that the progress thread has to look at, and its bell. Used under the data lock.
#pragma once

#include <utility>
#include <vector>

#include "btl_openib/base/descriptor.h"
#include "btl_openib/base/host.h"

namespace openib {

// A peer's place on the list.
class WorkItem {
public:
    explicit WorkItem(ProcessName peer) : peer_(peer) {}

    ProcessName peer() const { return peer_; }
    bool is_listed() const { return listed_; }

private:
    friend class WorkList;

    ProcessName peer_;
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
    void add_urgent(WorkItem& item) {
        add(item);
        wake();
    }

    // Has the progress thread look within a few milliseconds.
    void rouse() {
        if (std::exchange(asleep_, false)) bell_.ring();
    }
    // Has it look at once.
    void wake() {
        if (!std::exchange(rung_, true)) bell_.ring();
    }
    // Any thread may ring it, with or without the lock.
    const Bell& bell() const { return bell_; }
    bool empty() const { return listed_.empty(); }
    size_t size() const { return listed_.size(); }

    // The rest is the progress thread's.
    void set_asleep(bool asleep) { asleep_ = asleep; }
    void on_woken() { rung_ = asleep_ = false; }
    // Each item counts as listed until unlist() is called. The list keeps its room.
    std::vector<WorkItem*> take() {
        std::vector<WorkItem*> taken = listed_;
        listed_.clear();
        return taken;
    }
    static void unlist(WorkItem& item) { item.listed_ = false; }

private:
    std::vector<WorkItem*> listed_;
    Bell bell_;
    bool asleep_ = true;  // the progress thread will not look again soon unless the bell rings
    bool rung_ = false;
};

}  // namespace openib
