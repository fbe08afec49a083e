#include "btl_openib/match/unexpected.h"

namespace openib::match {
namespace {

UnexpectedEntry* owner_in_table(Hook<>& hook, Shape shape) {
    return static_cast<UnexpectedEntry*>(reinterpret_cast<PatternHooks*>(&hook - shape));
}

constexpr Shape kAllWild = kWildSource | kWildTag;
constexpr int32_t kAnyNegativeTag = kAnyTag - 1;

// As pattern_for, but the table of kAllWild has only two keys for each context.
Envelope key_for(const Envelope& message, Shape shape) {
    if (shape == kAllWild && message.tag < 0) return {message.context, kAnySource, kAnyNegativeTag};
    return pattern_for(message, shape);
}

}  // namespace

Envelope UnexpectedMessages::KeyOf::operator()(Hook<>& hook) const {
    return key_for(owner_in_table(hook, shape)->envelope, shape);
}

void UnexpectedMessages::remove(UnexpectedEntry& message) {
    message.unlink();
    for (Shape shape = 0; shape < kShapes; ++shape) {
        if (!message.by_pattern[shape].linked()) continue;
        tables_[shape].erase(message.by_pattern[shape]);
        tables_[shape].shrink();
    }
}

UnexpectedEntry* UnexpectedMessages::search(const Envelope& pattern) {
    const Shape shape = shape_of(pattern);
    UnexpectedEntry& oldest = in_order_.front();
    return pattern_for(oldest.envelope, shape) == pattern ? &oldest : look_up(shape, pattern);
}

UnexpectedEntry* UnexpectedMessages::find_in(uint32_t context) {
    UnexpectedEntry* found = look_up(kAllWild, {context, kAnySource, kAnyTag});
    return found ? found : look_up(kAllWild, {context, kAnySource, kAnyNegativeTag});
}

UnexpectedEntry* UnexpectedMessages::look_up(Shape shape, const Envelope& key) {
    hash_newcomers(shape);
    Hook<>* found = tables_[shape].find(key);
    return found ? owner_in_table(*found, shape) : nullptr;
}

// Messages enter a table in order of arrival, so those that it lacks are at the end of the list.
// This walks back to the last one that it has, and adds the rest.
void UnexpectedMessages::hash_newcomers(Shape shape) {
    auto message = end();
    while (message != begin() && !std::prev(message)->by_pattern[shape].linked()) --message;
    for (; message != end(); ++message)
        tables_[shape].insert(message->by_pattern[shape], key_for(message->envelope, shape));
}

}  // namespace openib::match
