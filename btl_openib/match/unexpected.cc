#include "btl_openib/match/unexpected.h"

namespace openib::match {
namespace {

UnexpectedEntry* owner_of(const ListNode& node, size_t offset) {
    return reinterpret_cast<UnexpectedEntry*>(reinterpret_cast<uintptr_t>(&node) - offset);
}

UnexpectedEntry* owner_in_table(const ListNode& node, Shape shape) {
    return owner_of(node, offsetof(UnexpectedEntry, by_pattern) + shape * sizeof(ListNode));
}

constexpr Shape kAllWild = kWildSource | kWildTag;
constexpr int32_t kAnyNegativeTag = kAnyTag - 1;

// As pattern_for, but the table of kAllWild has only two keys for each context.
Envelope key_for(const Envelope& message, Shape shape) {
    if (shape == kAllWild && message.tag < 0) return {message.context, kAnySource, kAnyNegativeTag};
    return pattern_for(message, shape);
}

}  // namespace

Envelope UnexpectedMessages::KeyOf::operator()(const ListNode& node) const {
    return key_for(owner_in_table(node, shape)->envelope, shape);
}

void UnexpectedMessages::remove(UnexpectedEntry& message) {
    message.in_order.unlink();
    for (Shape shape = 0; shape < kShapes; ++shape) {
        if (!message.by_pattern[shape].linked()) continue;
        tables_[shape].erase(message.by_pattern[shape]);
        tables_[shape].shrink();
    }
}

UnexpectedEntry* UnexpectedMessages::find(const Envelope& pattern) {
    const Shape shape = shape_of(pattern);
    UnexpectedEntry* oldest = first();
    if (!oldest || pattern_for(oldest->envelope, shape) == pattern) return oldest;
    return look_up(shape, pattern);
}

UnexpectedEntry* UnexpectedMessages::find_in(uint32_t context) {
    UnexpectedEntry* found = look_up(kAllWild, {context, kAnySource, kAnyTag});
    return found ? found : look_up(kAllWild, {context, kAnySource, kAnyNegativeTag});
}

UnexpectedEntry* UnexpectedMessages::look_up(Shape shape, const Envelope& key) {
    hash_newcomers(shape);
    const ListNode* found = tables_[shape].find(key);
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
        tables_[shape].insert(message->by_pattern[shape], key_for(message->envelope, shape));
    }
}

}  // namespace openib::match
