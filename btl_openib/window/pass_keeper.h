// Rank 0's account of who has a window's passes.
#pragma once

#include <functional>
#include <map>

#include "btl_openib/window/wire.h"

namespace openib::window {

// All passes that are out are of one kind. A rank keeps its pass until it is recalled, and the
// kinds take turns. As with readers behind a writer, a rank that is overdue joins the holders of
// its kind, and so does any other until those holders have gone. Each such extension of a
// turn takes a longer wait than the last.
class PassKeeper {
public:
    // It must not call the keeper.
    using Tell = std::function<void(uint32_t rank, Notice notice, uint64_t value)>;

    explicit PassKeeper(Tell tell) : tell_(std::move(tell)) {}

    // It also gives back the rank's pass of the other kind.
    void ask(uint32_t rank, Pass kind);
    void give_back(uint32_t rank);
    void note_overdue(uint32_t rank, Pass kind);

private:
    using Waiting = std::map<uint32_t, uint64_t>;  // how often each rank has been overdue

    Waiting& waiting_for(Pass kind) { return waiting_[kind == Pass::kAll]; }
    void settle();

    Tell tell_;
    Pass kind_ = Pass::kWriter;
    std::map<uint32_t, bool> holders_;  // true for one that has kept another rank waiting too long
    size_t overstaying_ = 0;            // so many are
    bool recalled_ = false;
    uint64_t extensions_ = 0;
    uint64_t urged_ = 0;  // the highest value in this turn's recalls
    std::array<Waiting, 2> waiting_;
};

}  // namespace openib::window
