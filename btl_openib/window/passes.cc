#include "btl_openib/window/passes.h"

namespace openib::window {
namespace {

constexpr uint32_t kKeeperRank = 0;

bool is_for_keeper(Notice notice) {
    return notice == Notice::kAskPass || notice == Notice::kReturnPass ||
           notice == Notice::kPassOverdue;
}

}  // namespace

Passes::Passes(const Setup& setup, const Messenger& messenger, Targets& targets)
    : setup_(setup),
      messenger_(messenger),
      targets_(targets),
      keeper_([this](uint32_t rank, Notice notice, uint64_t value) {
          tell_member(rank, notice, value);
      }) {}

Passes::~Passes() {
    for (const auto& [rank, peer] : members_) messenger_.engine.release(*peer);
}

void Passes::reach_keeper() {
    if (keeper_rank_ || setup_.rank == kKeeperRank) return;
    Target& target = targets_.get(kKeeperRank);
    targets_.reach(target);
    keeper_rank_ = &target;
}

bool Passes::use(Target& target, Pass kind) {
    wanted_ = kind;
    // It counts as a user meanwhile, or rank 0 could recall its own pass before it has used it.
    ++users_;
    if (held_ != kind && asked_ == Pass::kNone) ask(kind);
    handle_own_notes();
    target.locker = std::this_thread::get_id();
    if (held_ == kind && (!recalled_ || may_prolong_turn())) {
        target.pass = PassState::kInUse;
        return true;
    }
    --users_;
    target.pass = PassState::kAwaited;
    if (waiting_.empty() && held_ == kind)
        remind_at_ = Clock::now() + kLockPatience * (1 + extensions_);
    waiting_.push_back(&target);
    return false;
}

// A thread that has a lock must be able to take more. Others wait, or their locks could overlap for
// ever, and they join by the keeper's rule.
bool Passes::may_prolong_turn() const {
    const auto is_ours = [](const auto& target) {
        return target->uses_pass() && target->locker == std::this_thread::get_id();
    };
    return users_ == 1 || overstaying_ != 0 || std::ranges::any_of(targets_.all(), is_ours);
}

void Passes::end_use(Target& target) {
    const PassState state = std::exchange(target.pass, PassState::kNone);
    if (state == PassState::kNone) return;
    if (state == PassState::kAwaited) {
        std::erase(waiting_, &target);
        return;
    }
    --users_;
    overstaying_ -= std::exchange(target.overstays, false);
    give_back_if_due();
    handle_own_notes();
}

void Passes::step_aside(Target& target) {
    end_use(target);
    if (use(target, Pass::kWriter)) resume(target);
}

void Passes::check_overdue(Time now) {
    if (waiting_.empty() || now < remind_at_) return;
    if (asked_ == Pass::kNone) {
        for (const auto& target : targets_.all()) target->overstays = target->uses_pass();
        overstaying_ = users_;
        ++extensions_;
        return admit_waiting();
    }
    remind_at_ = now + kLockPatience;
    tell_keeper(Notice::kPassOverdue, asked_);
    handle_own_notes();
}

void Passes::ask(Pass kind) {
    held_ = Pass::kNone;
    recalled_ = false;
    extensions_ = 0;
    asked_ = kind;
    remind_at_ = Clock::now() + kLockPatience;
    tell_keeper(Notice::kAskPass, kind);
}

void Passes::give_back_if_due() {
    if (users_ != 0 || !std::exchange(recalled_, false)) return;
    tell_keeper(Notice::kReturnPass, std::exchange(held_, Pass::kNone));
    if (!waiting_.empty()) ask(wanted_);
}

bool Passes::on_notice(Peer& peer, uint32_t rank, Notice notice, uint64_t value) {
    if (rank == setup_.rank || (is_for_keeper(notice) ? setup_.rank : rank) != kKeeperRank)
        return false;
    if (is_for_keeper(notice) && members_.emplace(rank, &peer).second)
        messenger_.engine.retain(peer);
    const bool understood = handle({rank, notice, value});
    handle_own_notes();
    return understood;
}

bool Passes::handle(const Note& note) {
    if (note.notice == Notice::kRecallPass) {
        recalled_ = held_ != Pass::kNone;  // it may have crossed our request for the other kind
        give_back_if_due();
        if (held_ == Pass::kWriter) ask_locks_to_step_aside(note.value);
        return true;
    }
    const auto kind = static_cast<Pass>(note.value);
    if (kind != Pass::kWriter && kind != Pass::kAll) return false;
    if (note.notice == Notice::kAskPass) keeper_.ask(note.rank, kind);
    if (note.notice == Notice::kReturnPass) keeper_.give_back(note.rank);
    if (note.notice == Notice::kPassOverdue) keeper_.note_overdue(note.rank, kind);
    return is_for_keeper(note.notice) || (note.notice == Notice::kGrantPass && on_grant(kind));
}

bool Passes::on_grant(Pass kind) {
    if (kind != asked_) return false;
    asked_ = Pass::kNone;
    held_ = kind;
    // They differ if the target for which we asked has been lost since.
    kind == wanted_ ? admit_waiting() : ask(wanted_);
    return true;
}

void Passes::admit_waiting() {
    for (Target* target : std::exchange(waiting_, {})) {
        target->pass = PassState::kInUse;
        ++users_;
        resume(*target);
    }
}

// A writer that has no lock yet may be waiting for a reader, and the reader for the rank that wants
// to lock all.
void Passes::ask_locks_to_step_aside(uint64_t periods) {
    std::vector<Target*> users;
    for (const auto& target : targets_.all()) {
        if (!target->uses_pass()) continue;
        if (target->lock != LockState::kRequested) return;
        users.push_back(target.get());
    }
    for (Target* target : users) {
        if (!target->direct) {
            send(target->peer, Notice::kStepAside, periods);
        } else if (target->direct->state.lock.must_step_aside(periods)) {
            target->pass = PassState::kInTheWay;
        }
    }
}

// If the target is lost, the wait for its reply finds that out.
void Passes::resume(const Target& target) {
    if (!target.direct) send(target.peer, Notice::kResume);
}

// Nobody waits for a reply to these, so nobody else would wake a rank that is outside MPI.
bool Passes::send(Peer* peer, Notice notice, uint64_t value) const {
    if (!peer || !messenger_.notify(*peer, notice, value)) return false;
    messenger_.engine.wake_behind_messages(*peer);
    return true;
}

// Without rank 0 every pass counts as granted, and the other ranks' locks still exclude each other.
void Passes::tell_keeper(Notice notice, Pass kind) {
    const auto value = static_cast<uint64_t>(kind);
    if (setup_.rank == kKeeperRank) {
        own_notes_.push_back({kKeeperRank, notice, value});
    } else if (!send(keeper_rank_->peer, notice, value) && notice != Notice::kReturnPass) {
        own_notes_.push_back({kKeeperRank, Notice::kGrantPass, value});
    }
}

void Passes::tell_member(uint32_t rank, Notice notice, uint64_t value) {
    if (rank == kKeeperRank) {
        own_notes_.push_back({kKeeperRank, notice, value});
    } else if (!send(members_.at(rank), notice, value)) {
        own_notes_.push_back({rank, Notice::kReturnPass, static_cast<uint64_t>(Pass::kAll)});
    }
}

void Passes::handle_own_notes() {
    for (; !own_notes_.empty(); own_notes_.pop_front()) handle(own_notes_.front());
}

}  // namespace openib::window
