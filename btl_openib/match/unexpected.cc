#include "btl_openib/match/unexpected.h"

namespace openib::match {
namespace {

UnexpectedEntry* owner_of(const ListNode& node, size_t offset) {
    return reinterpret_cast<UnexpectedEntry*>(reinterpret_cast<uintptr_t>(&node) - offset);
}

UnexpectedEntry* owner_in_table(const ListNode& node, Shape shape) {
    return owner_of(node, offsetof(UnexpectedEntry, by_pattern) + shape * sizeof(ListNode));
}

}  // namespace

Envelope UnexpectedMessages::KeyOf::operator()(const ListNode& node) const {
    return pattern_for(owner_in_table(node, shape)->envelope, shape);
}

void UnexpectedMessages::remove(UnexpectedEntry& message) {
    message.in_order.unlink();
    for (Shape shape = 0; shape < kShapes; ++shape) {
        if (message.by_pattern[shape].linked()) tables_[shape].erase(message.by_pattern[shape]);
    }
}

UnexpectedEntry* UnexpectedMessages::find(const Envelope& pattern) {
    const Shape shape = shape_of(pattern);
    UnexpectedEntry* oldest = first();
    if (!oldest || pattern_for(oldest->envelope, shape) == pattern) return oldest;
    hash_newcomers(shape);
    const ListNode* found = tables_[shape].find(pattern);
    return found ? owner_in_table(*found, shape) : nullptr;
}

UnexpectedEntry* UnexpectedMessages::at(ListNode* place) {
    return place == &in_order_ ? nullptr : owner_of(*place, offsetof(UnexpectedEntry, in_order));
}

// Messages enter a table in order of arrival, so those that it lacks are at the end of the list.
// This walks back to the last one that it has, and adds the rest.
void UnexpectedMessages::hash_newcomers(Shape shape) {
    ListNode* last_hashed = in_order_.previous;
    while (last_hashed != &in_order_ && !at(last_hashed)->by_pattern[shape].linked()) {
        last_hashed = last_hashed->previous;
    }
    for (UnexpectedEntry* message = at(last_hashed->next); message; message = after(*message)) {
        tables_[shape].insert(message->by_pattern[shape], pattern_for(message->envelope, shape));
    }
}

}  // namespace openib::match
