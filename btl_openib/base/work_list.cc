#include "btl_openib/base/work_list.h"

namespace openib {

std::vector<WorkItem*> WorkList::take(Time now) {
    while (next_deadline() <= now) {
        WorkItem& item = *heap_.front().item;
        remove_deadline(item);
        if (!std::exchange(item.listed_, true)) listed_.push_back(&item);
    }
    if (heap_.empty()) heap_.shrink_to_fit();
    return std::exchange(listed_, {});
}

void WorkList::set_deadline(WorkItem& item, Time due) {
    remove_deadline(item);
    if (due == kNever) return;
    heap_.emplace_back();
    sift(heap_.size() - 1, {due, &item});
}

void WorkList::remove_deadline(WorkItem& item) {
    const size_t place = std::exchange(item.place_, WorkItem::kNowhere);
    if (place == WorkItem::kNowhere) return;
    const Deadline last = heap_.back();
    heap_.pop_back();
    if (place != heap_.size()) sift(place, last);
}

// Moves the hole at `place` up or down the heap to where `deadline` belongs, and fills it.
void WorkList::sift(size_t place, Deadline deadline) {
    const auto fill = [this](size_t hole, Deadline with) {
        heap_[hole] = with;
        with.item->place_ = hole;
    };
    for (; place != 0 && deadline.due < heap_[(place - 1) / 2].due; place = (place - 1) / 2)
        fill(place, heap_[(place - 1) / 2]);
    for (size_t child; (child = 2 * place + 1) < heap_.size(); place = child) {
        if (child + 1 < heap_.size() && heap_[child + 1].due < heap_[child].due) ++child;
        if (deadline.due <= heap_[child].due) break;
        fill(place, heap_[child]);
    }
    fill(place, deadline);
}

}  // namespace openib
