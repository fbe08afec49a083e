// The bytes of one target that an origin's operations read and write while they are under way.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "btl_openib/window/layout.h"

namespace openib::window {

// Operations have numbers that never fall, and all up to `done` have taken effect. Adding one only
// lists it. It is indexed once a search comes near, so a stream through a window indexes nothing.
class Footprint {
public:
    void add(const Run& run, bool writes, uint64_t number, uint64_t done) {
        if (newest_.number > done) list_newest(done);
        newest_ = {run, number, writes};
    }

    // Whether the order matters between an operation on `where` and one that is under way. The gaps
    // in a run of very many blocks may count as touched.
    bool conflicts(const Span& where, bool writes, uint64_t done);

    // Both are for when all are done. The second gives back the memory that a burst took.
    void clear() {
        listed_.clear();
        newest_.number = in_hulls_ = last_in_hulls_ = 0;
    }
    void shrink() {
        if (listed_.capacity() > kKeptEntries || index_) *this = {};
    }

private:
    static constexpr size_t kKeptEntries = 128;

    struct Interval {
        bool meets(Interval other) const { return begin < other.end && other.begin < end; }

        uint64_t begin = UINT64_MAX;
        uint64_t end = 0;
    };

    struct Entry {
        Run run;
        uint64_t number = 0;
        bool writes = false;
    };

    // Disjoint intervals, each with the last operation that touched it.
    class Index {
    public:
        void paint(Interval bytes, uint64_t number, uint64_t done);
        bool meets(Interval bytes, uint64_t done);

    private:
        struct Stretch {
            uint64_t begin;
            uint64_t number;
        };
        std::map<uint64_t, Stretch> by_end_;
        size_t sweep_at_ = kKeptEntries;
    };

    static Interval hull_of(const Run& run);
    template <class Test>
    static bool any_block(const Run& run, Test test);

    void list_newest(uint64_t done);
    void make_room(uint64_t done);
    void widen_hulls(uint64_t done);
    void index_listed(uint64_t done);

    Entry newest_;  // kept apart, since most operations are done before the next comes
    std::vector<Entry> listed_;
    size_t in_hulls_ = 0;         // so many of them
    uint64_t last_in_hulls_ = 0;  // its number
    // Both are for reads, then for writes.
    std::array<Interval, 2> hulls_;
    std::unique_ptr<std::array<Index, 2>> index_;
};

}  // namespace openib::window
