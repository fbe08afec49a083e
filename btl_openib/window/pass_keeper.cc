#include "btl_openib/window/pass_keeper.h"

#include <utility>

namespace openib::window {
namespace {

Pass opposite(Pass kind) { return kind == Pass::kAll ? Pass::kWriter : Pass::kAll; }

}  // namespace

void PassKeeper::ask(uint32_t rank, Pass kind) {
    waiting_for(kind).emplace(rank, 0);
    give_back(rank);
}

void PassKeeper::give_back(uint32_t rank) {
    if (const auto holder = holders_.extract(rank)) overstaying_ -= holder.mapped();
    settle();
}

void PassKeeper::note_overdue(uint32_t rank, Pass kind) {
    const auto waiting = waiting_for(kind).find(rank);
    if (waiting == waiting_for(kind).end()) return;
    const uint64_t periods = ++waiting->second;
    if (kind != kind_ && periods > urged_) {
        urged_ = periods;
        for (const auto& [holder, overstays] : holders_)
            tell_(holder, Notice::kRecallPass, periods);
    } else if (kind == kind_ && periods > extensions_) {
        ++extensions_;
        for (auto& [holder, overstays] : holders_) overstays = true;
        overstaying_ = holders_.size();
        settle();
    }
}

void PassKeeper::settle() {
    const bool is_new_turn = holders_.empty();
    if (is_new_turn) {
        recalled_ = false;
        extensions_ = urged_ = 0;
        if (!waiting_for(opposite(kind_)).empty()) kind_ = opposite(kind_);
    }
    const bool is_contested = !waiting_for(opposite(kind_)).empty();
    if (is_new_turn || !is_contested || overstaying_ != 0) {
        for (const auto& [rank, periods] : std::exchange(waiting_for(kind_), {})) {
            holders_.emplace(rank, false);
            tell_(rank, Notice::kGrantPass, static_cast<uint64_t>(kind_));
            if (recalled_) tell_(rank, Notice::kRecallPass, 0);
        }
    }
    if (!is_contested || std::exchange(recalled_, true)) return;
    for (const auto& [holder, overstays] : holders_) tell_(holder, Notice::kRecallPass, 0);
}

}  // namespace openib::window
