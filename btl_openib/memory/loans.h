// Lending memory to a peer for one transfer. The borrower asks for a range, the lender grants a
// numbered loan with a key, and the borrower returns the number. A rendezvous is a loan that nobody
// has asked for. Each layer carries these in messages of its own; docs/wire.md is the
// specification.
#pragma once

#include <optional>
#include <vector>

#include "btl_openib/memory/registration_cache.h"
#include "btl_openib/status/containers.h"

namespace openib {

struct LoanRequest {
    uint64_t address = 0;
    uint64_t size = 0;
    uint32_t rights = 0;
    uint32_t ticket = 0;  // of a staged region
};

// A size of 0 is a refusal.
struct Loan {
    uint64_t number = 0;
    uint64_t address = 0;
    uint64_t size = 0;
};

struct Grant {
    Loan loan;
    RemoteKey key;
};

// The lender's open loans, with what it keeps for each. A number is used again as soon as its loan
// has ended. Not thread safe.
template <class Borrower, class Kept>
class LoanTable {
public:
    struct Entry : Kept {
        Borrower* borrower = nullptr;  // null while the number is free
    };

    // The entry is as its last loan left it. Other entries may move.
    uint32_t open(Borrower& borrower) {
        if (free_.empty()) {
            free_.push_back(entries_.size());
            entries_.push_back({});
        }
        const uint32_t number = free_.back();
        free_.pop_back();
        entries_[number].borrower = &borrower;
        return number;
    }
    uint32_t open(Borrower& borrower, const Kept& kept) {
        const uint32_t number = open(borrower);
        static_cast<Kept&>(entries_[number]) = kept;
        return number;
    }

    // For a number from the wire: null unless that borrower holds it.
    Entry* find(const Borrower& borrower, uint64_t number) {
        return number < size() && entries_[number].borrower == &borrower ? &entries_[number]
                                                                         : nullptr;
    }

    void close(uint32_t number) {
        entries_[number].borrower = nullptr;
        free_.push_back(number);
    }

    // A return: find() and close().
    std::optional<Kept> take_back(const Borrower& borrower, uint64_t number) {
        if (!find(borrower, number)) return std::nullopt;
        close(number);
        return entries_[number];
    }

    // Closes a lost borrower's loans, and gives what was kept for them.
    std::vector<Kept> write_off(const Borrower& borrower) {
        std::vector<Kept> all;
        for (uint32_t number = 0; number < size(); ++number) {
            if (const auto kept = take_back(borrower, number)) all.push_back(*kept);
        }
        return all;
    }

    // These include the free numbers.
    size_t size() const { return entries_.size(); }
    Entry& operator[](uint32_t number) { return entries_[number]; }
    const Entry& operator[](uint32_t number) const { return entries_[number]; }
    const auto& entries() const { return entries_; }
    static constexpr auto rows() { return &LoanTable::entries_; }  // for openib_top

private:
    status::Rows<Entry> entries_;
    std::vector<uint32_t> free_;
};

}  // namespace openib
