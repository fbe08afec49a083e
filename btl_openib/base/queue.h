#pragma once

namespace openib {

// First in, first out, linked through the items' own `next`. It does not own them.
template <class Item>
class Queue {
public:
    bool empty() const { return head_ == nullptr; }
    Item* front() const { return head_; }
    Item* back() const { return head_ ? tail_ : nullptr; }

    void push(Item* item) {
        item->next = nullptr;
        if (head_) {
            tail_->next = item;
        } else {
            head_ = item;
        }
        tail_ = item;
    }

    // Leaves `other` empty.
    void append(Queue& other) {
        if (other.empty()) return;
        if (head_) {
            tail_->next = other.head_;
        } else {
            head_ = other.head_;
        }
        tail_ = other.tail_;
        other.head_ = nullptr;
    }

    // Null when empty.
    Item* pop() {
        Item* item = head_;
        if (item) head_ = static_cast<Item*>(item->next);
        return item;
    }

    // For openib_top, which follows the links from another process.
    static constexpr auto head() { return &Queue::head_; }

private:
    Item* head_ = nullptr;
    Item* tail_ = nullptr;
};

}  // namespace openib
