// Messages that wait for a receive.
#pragma once

#include <array>

#include "btl_openib/match/hash_table.h"

namespace openib::match {

struct UnexpectedEntry {
    std::array<ListNode, kShapes> by_pattern{};
    ListNode in_order{};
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

    void add(UnexpectedEntry& message) { in_order_.append(message.in_order); }
    void remove(UnexpectedEntry& message);

    // The earliest message that matches, or null.
    UnexpectedEntry* find(const Envelope& pattern);

    // One of the context's messages, or null.
    UnexpectedEntry* find_in(uint32_t context);

    // For walking in order of arrival; null at the end.
    UnexpectedEntry* first() { return at(in_order_.next); }
    UnexpectedEntry* after(const UnexpectedEntry& message) { return at(message.in_order.next); }

private:
    friend struct StatusTables;

    struct KeyOf {
        Shape shape;
        Envelope operator()(const ListNode& node) const;
    };

    UnexpectedEntry* at(ListNode* place);
    UnexpectedEntry* look_up(Shape shape, const Envelope& key);
    void hash_newcomers(Shape shape);

    ListNode in_order_{};
    std::array<HashTable<KeyOf>, kShapes> tables_{HashTable<KeyOf>({0}), HashTable<KeyOf>({1}),
                                                  HashTable<KeyOf>({2}), HashTable<KeyOf>({3})};
};

}  // namespace openib::match
