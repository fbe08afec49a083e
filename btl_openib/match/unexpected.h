// Messages that wait for a receive.
#pragma once

#include <array>

#include "btl_openib/match/chains.h"

namespace openib::match {

struct Arrival {
    std::array<Hook, kShapes> by_pattern{};
    Hook in_order{};
    Envelope envelope{};
};

// There is a table for each shape of pattern. A message enters one only when a search needs that
// table, so messages that are received in the order of their arrival are never hashed.
class UnexpectedMessages {
public:
    UnexpectedMessages() { in_order_.make_empty_list(); }
    UnexpectedMessages(const UnexpectedMessages&) = delete;
    UnexpectedMessages& operator=(const UnexpectedMessages&) = delete;

    bool empty() const { return in_order_.next == &in_order_; }

    void add(Arrival& message) { in_order_.append(message.in_order); }
    void remove(Arrival& message);

    // The earliest message that matches, or null.
    Arrival* find(const Envelope& pattern);

    // For walking in order of arrival; null at the end.
    Arrival* first() { return at(in_order_.next); }
    Arrival* after(const Arrival& message) { return at(message.in_order.next); }

private:
    struct KeyOf {
        Shape shape;
        Envelope operator()(const Hook& hook) const;
    };

    Arrival* at(Hook* place);
    void hash_newcomers(Shape shape);

    Hook in_order_{};
    std::array<Chains<KeyOf>, kShapes> tables_{Chains<KeyOf>({0}), Chains<KeyOf>({1}),
                                               Chains<KeyOf>({2}), Chains<KeyOf>({3})};
};

}  // namespace openib::match
