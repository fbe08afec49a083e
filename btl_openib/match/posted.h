// Receives that wait for a message.
#pragma once

#include <array>

#include "btl_openib/match/requests.h"

namespace openib::match {

// A message matches its own envelope, and that with a wildcard for the source, the tag or both. It
// looks those four up, and takes the receive that was posted first.
class PostedReceives {
public:
    bool empty() const { return table_.size() == 0; }

    [[gnu::always_inline]] void add(Receive& receive) {
        receive.number = next_number_++;
        if (const Shape shape = shape_of(receive.envelope)) [[unlikely]] {
            ++wild_;
            ++with_shape_[shape];
        }
        table_.insert(receive, receive.envelope);
    }

    void remove(Receive& receive) {
        if (const Shape shape = shape_of(receive.envelope)) {
            --wild_;
            --with_shape_[shape];
        }
        table_.erase(receive);
    }

    // Removes the earliest receive that matches; null if there is none.
    [[gnu::always_inline]] Receive* take(const Envelope& message) {
        if (wild_ != 0) [[unlikely]]
            return take_among_wildcards(message);
        Receive* found = table_.find(message);
        if (found) table_.erase(*found);
        return found;
    }

    // The receive that take() would give.
    Receive* peek(const Envelope& message) {
        Receive* earliest = nullptr;
        for (Shape shape = 0; shape < kShapes; ++shape) {
            if ((shape == 0 ? table_.size() - wild_ : with_shape_[shape]) == 0) continue;
            Receive* found = table_.find(pattern_for(message, shape));
            if (found && (!earliest || found->number < earliest->number)) earliest = found;
        }
        return earliest;
    }

    static status::Entries status(const status::Entries& callers);

private:
    struct KeyOf {
        const Envelope& operator()(const Receive& receive) const { return receive.envelope; }
    };
    using Table = HashTable<Receive, KeyOf>;

    [[gnu::noinline]] Receive* take_among_wildcards(Envelope message) {
        Receive* earliest = peek(message);
        if (earliest) remove(*earliest);
        return earliest;
    }

    Table table_;
    uint64_t next_number_ = 0;
    size_t wild_ = 0;
    std::array<size_t, kShapes> with_shape_{};
};

}  // namespace openib::match
