#pragma once

namespace openib {

// First in, first out, linked through the items' own `next`. It does not own them.
template <class Item>
class Queue {
public:
    bool empty() const { return head_ == nullptr; }
    Item* front() const { return head_; }

    void push(Item* item) {
        item->next = nullptr;
        if (head_) {
            tail_->next = item;
        } else {
            head_ = item;
        }
        tail_ = item;
    }

    // Null when empty.
    Item* pop() {
        Item* item = head_;
        if (item) head_ = static_cast<Item*>(item->next);
        return item;
    }

private:
    friend struct EngineTables;

    Item* head_ = nullptr;
    Item* tail_ = nullptr;
};

}  // namespace openib
