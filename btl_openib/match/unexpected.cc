#include "btl_openib/match/unexpected.h"

namespace openib::match {
namespace {

Arrival* owner_of(const Hook& hook, size_t offset) {
    return reinterpret_cast<Arrival*>(reinterpret_cast<uintptr_t>(&hook) - offset);
}

Arrival* owner_in_table(const Hook& hook, Shape shape) {
    return owner_of(hook, offsetof(Arrival, by_pattern) + shape * sizeof(Hook));
}

}  // namespace

Envelope UnexpectedMessages::KeyOf::operator()(const Hook& hook) const {
    return pattern_for(owner_in_table(hook, shape)->envelope, shape);
}

void UnexpectedMessages::remove(Arrival& message) {
    message.in_order.unlink();
    for (Shape shape = 0; shape < kShapes; ++shape) {
        if (message.by_pattern[shape].linked()) tables_[shape].erase(message.by_pattern[shape]);
    }
}

Arrival* UnexpectedMessages::find(const Envelope& pattern) {
    const Shape shape = shape_of(pattern);
    Arrival* oldest = first();
    if (!oldest || pattern_for(oldest->envelope, shape) == pattern) return oldest;
    hash_newcomers(shape);
    const Hook* found = tables_[shape].find(pattern);
    return found ? owner_in_table(*found, shape) : nullptr;
}

Arrival* UnexpectedMessages::at(Hook* place) {
    return place == &in_order_ ? nullptr : owner_of(*place, offsetof(Arrival, in_order));
}

// All that a table holds arrived before all that it lacks.
void UnexpectedMessages::hash_newcomers(Shape shape) {
    Hook* last_hashed = in_order_.previous;
    while (last_hashed != &in_order_ && !at(last_hashed)->by_pattern[shape].linked()) {
        last_hashed = last_hashed->previous;
    }
    for (Arrival* message = at(last_hashed->next); message; message = after(*message)) {
        tables_[shape].insert(message->by_pattern[shape], pattern_for(message->envelope, shape));
    }
}

}  // namespace openib::match
