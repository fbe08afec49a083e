// Messages that wait for a receive.
#pragma once

#include <array>

#include "btl_openib/match/hash_table.h"

namespace openib::match {

struct PatternHooks {
    std::array<Hook<>, kShapes> by_pattern;
};

struct UnexpectedEntry : PatternHooks, Hook<> {
    Envelope envelope{};
};

// There is a table for each shape of pattern. A message enters one only when a search needs that
// table, so messages that are received in the order of their arrival are never hashed.
class UnexpectedMessages {
public:
    // The list's own empty() costs two more instructions, in every receive.
    bool empty() const { return in_order_.begin() == in_order_.end(); }

    void add(UnexpectedEntry& message) { in_order_.push_back(message); }
    void remove(UnexpectedEntry& message);

    // The earliest message that matches, or null.
    UnexpectedEntry* find(const Envelope& pattern) { return empty() ? nullptr : search(pattern); }

    // One of the context's messages, or null.
    UnexpectedEntry* find_in(uint32_t context);

    // In order of arrival.
    auto begin() { return in_order_.begin(); }
    auto end() { return in_order_.end(); }

    static status::Entries status();

private:
    struct KeyOf {
        Shape shape;
        Envelope operator()(Hook<>& hook) const;
    };
    using Table = HashTable<Hook<>, KeyOf>;

    UnexpectedEntry* search(const Envelope& pattern);
    UnexpectedEntry* look_up(Shape shape, const Envelope& key);
    void hash_newcomers(Shape shape);

    List<UnexpectedEntry> in_order_;
    std::array<Table, kShapes> tables_{Table({0}), Table({1}), Table({2}), Table({3})};
};

}  // namespace openib::match
