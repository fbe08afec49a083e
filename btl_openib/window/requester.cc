#include "btl_openib/window/requester.h"

namespace openib::window {
namespace {

using namespace std::chrono_literals;

// A request costs the bytes that it and its reply can tie up in the engine's queues.
constexpr size_t kCostOfMessage = 128;
constexpr size_t kCostPerReply = size_t{256} << 10;
constexpr size_t kMostCostInFlight = size_t{4} << 20;

// A wake costs the target an interrupt, so one that is polling gets time to answer first.
constexpr Duration kFirstWake = 8us;
constexpr Duration kFirstWakePerTarget = 500ns;
constexpr Duration kFirstWakePerByte = 1ns;
constexpr int kWakeBackOff = 4;
constexpr Duration kLongestWake = kLockPatience;

}  // namespace

Requester::Requester(const Messenger& messenger, Runner& runner, Targets& targets, Passes& passes)
    : messenger_(messenger),
      runner_(runner),
      targets_(targets),
      passes_(passes),
      room_((std::min(messenger.engine.largest_whole_message(), kMostAccessBytes) - sizeof(Header) -
             sizeof(AccessHeader)) &
            ~size_t{7}) {}

uint32_t Requester::with_lock(Target& target, uint32_t flags) {
    target.lock = LockState::kRequested;
    const bool needs_pass = target.lock_mode == kLockExclusive && !(flags & kUnlock);
    if (needs_pass && !passes_.use(target, Pass::kWriter)) flags |= kParked;
    return flags | target.lock_mode | kWantsReply;
}

// If the request fetches, the last of the target's expected parts is its last.
template <class Fill>
[[gnu::always_inline]] inline void Requester::transmit(Target& target, uint32_t flags, size_t size,
                                                       size_t fetched, Fill&& fill) {
    if (target.lock == LockState::kDeferred && !(flags & kQuery) && !target.direct) [[unlikely]]
        flags = with_lock(target, flags);
    const size_t cost = kCostOfMessage + size + fetched;
    in_flight_ += cost;
    target.unconfirmed += cost;
    if (fetched != 0 || target.unconfirmed >= kCostPerReply) flags |= kWantsReply;
    if (flags & kWantsReply) {
        Expected& last = fetched != 0 ? target.expected.back() : expect_nothing(target);
        last.ends_reply = true;
        last.cost = std::exchange(target.unconfirmed, 0);
        ++target.asked;
    }
    targets_.activate(target);
    if (target.lost || !messenger_.send(*target.peer, kRequestTag, flags, size, fill)) [[unlikely]]
        lose(target);
}

[[gnu::always_inline]] inline void Requester::expect(Target& target, const Part& part,
                                                     size_t index) {
    Expected& expected = pool_.append_to(target.expected);
    expected.result = part.result;
    if (const Layout* layout = part.result.layout()) expected.layout = layout->shared_from_this();
    expected.request = part.request;
    if (part.request) ++part.request->unfinished;
    expected.size = part.header.size;
    expected.access_bit = 1U << index;
    expected.ends_reply = false;
    target.last_fetch = target.asked + 1;
}

Expected& Requester::expect_nothing(Target& target) {
    Expected& expected = pool_.append_to(target.expected);
    expected.request = nullptr;
    expected.size = expected.access_bit = 0;
    return expected;
}

// The access travels in the next request.
[[gnu::always_inline]] inline void Requester::note(Target& target, const Part& part) {
    const AccessHeader& header = part.header;
    const auto add = [&](const Run& run) __attribute__((always_inline)) {
        target.requested.add(run, header.op() != Op::kNoOp, target.last_access, target.answered);
    };
    target.last_access = target.asked + 1;
    if (header.runs == 0) add({header.address, 0, header.size, 1});
    for (const WireRun& run : std::span(part.runs, header.runs))
        add({run.address, run.stride, run.length, run.count});
}

[[gnu::always_inline]] inline void Requester::send_part(Target& target, const Part& part,
                                                        bool may_hold) {
    const AccessHeader& header = part.header;
    const size_t runs_size = header.runs * sizeof(WireRun);
    const size_t operand = operand_size(header.op(), header.size);
    const size_t size = sizeof header + runs_size + padded(operand);
    const size_t fetched = header.fetches() ? header.size : 0;
    const auto fill = [&](std::byte * to) __attribute__((always_inline)) {
        std::memset(to + size - 8, 0, 8);  // the padding
        std::memcpy(to, &header, sizeof header);
        if (runs_size != 0) std::memcpy(to + sizeof header, part.runs, runs_size);
        if (operand != 0) part.origin.gather(to + sizeof header + runs_size, operand);
    };

    if (may_hold && target.lock == LockState::kDeferred && held_size_ + size <= held_.size() &&
        held_count_ < kMostAccesses && held_fetched_ + fetched <= room_) {
        if (fetched != 0) expect(target, part, held_count_);
        note(target, part);
        fill(&held_[held_size_]);
        held_for_ = &target;
        ++held_count_;
        held_size_ += size;
        held_fetched_ += fetched;
        return;
    }
    if (held_for_ == &target || target.lock == LockState::kRequested ||
        in_flight_ > kMostCostInFlight) [[unlikely]] {
        make_way(target);
    }
    if (fetched != 0) expect(target, part, 0);
    note(target, part);
    transmit(target, 0, size, fetched, fill);
}

void Requester::make_way(Target& target) {
    if (held_for_ == &target) ask(target);
    wait([&] {
        if (in_flight_ <= kMostCostInFlight) return target.lock != LockState::kRequested;
        for (Target* other : targets_.active) {
            if (other->unconfirmed != 0) ask(*other);
        }
        return false;
    });
}

void Requester::send(Target& target, const Operation& operation, const Span& where, bool may_hold) {
    if (where.layout || operation.origin.layout || operation.result.layout || where.size > room_)
        [[unlikely]]
        return send_in_parts(target, operation, where, may_hold);
    Cursor origin({operation.origin.address, operation.origin.size});
    Cursor result({operation.result.address, operation.result.size});
    const AccessHeader header{operation.action(), operation.element, 0,
                              static_cast<uint32_t>(where.size), where.address};
    send_part(target, {header, nullptr, origin, result, operation.request}, may_hold);
}

void Requester::send_in_parts(Target& target, const Operation& operation, const Span& where,
                              bool may_hold) {
    Cursor origin(operation.origin);
    Cursor result(operation.result);
    Part part{{operation.action(), operation.element, 0, 0, 0},
              nullptr,
              origin,
              result,
              operation.request};
    for (Cutter cutter(where, operation.granule); !cutter.done() && !target.lost;) {
        part.runs = cutter.cut(room_, part.header);
        if (operation.origin.is_on_gpu() && operation.op != Op::kNoOp) {
            // A small message is filled under the engine's lock, which must not wait for a GPU.
            Bytes operand(operand_size(operation.op, part.header.size));
            origin.gather(operand.data(), operand.size());
            Cursor copy({reinterpret_cast<uintptr_t>(operand.data()), operand.size()});
            send_part(target, {part.header, part.runs, copy, result, part.request}, may_hold);
        } else {
            send_part(target, part, may_hold);
        }
        if (operation.fetches) result.skip(part.header.size);
    }
}

void Requester::ask(Target& target, uint32_t flags) {
    size_t size = 0;
    size_t fetched = 0;
    if (held_for_ == &target) {
        held_for_ = nullptr;
        held_count_ = 0;
        size = std::exchange(held_size_, 0);
        fetched = std::exchange(held_fetched_, 0);
    }
    transmit(target, flags | kWantsReply, size, fetched,
             [&](std::byte* to) { copy_short(to, held_.data(), size); });
}

template <class Answer>
Answer Requester::query(Target& target, const LoanRequest& query) {
    Answer answer;
    Cursor result({reinterpret_cast<uintptr_t>(&answer), sizeof answer});
    if (!target.direct) await_grant(target);
    expect(target, {{0, Element::kOpaque, 0, sizeof answer, 0}, nullptr, result, result, nullptr},
           0);
    transmit(target, kQuery, sizeof query, sizeof answer,
             [&](std::byte* to) { std::memcpy(to, &query, sizeof query); });
    await_reply(target, target.asked);
    return answer;
}
template Descriptor Requester::query(Target&, const LoanRequest&);
template Grant Requester::query(Target&, const LoanRequest&);

[[gnu::always_inline]] inline void Requester::retire_first(Target& target, Status status) {
    Expected& part = target.expected.front();
    if (part.request) {
        targets_.finish(*part.request, status);
    } else if (status != Status::kOk) {
        target.status = status;
    }
    if (part.ends_reply) in_flight_ -= part.cost;
    if (part.layout) part.layout.reset();
    pool_.recycle_first_of(target.expected);
}

bool Requester::on_reply(Target& target, uint32_t refused, ByteView body) {
    if (!target.awaits_reply()) return target.lost;
    for (bool ended = false; !ended;) {
        Expected& part = target.expected.front();
        if (body.size() < part.size) return false;
        const bool in_range = !(refused & part.access_bit);
        if (in_range && part.size != 0) part.result.scatter(body.data(), part.size);
        body = body.subspan(part.size);
        refused &= ~part.access_bit;
        ended = part.ends_reply;
        retire_first(target, in_range ? Status::kOk : Status::kRange);
    }
    if (refused != 0) target.status = Status::kRange;
    target.wake_delay = {};
    if (++target.answered == target.asked && target.lock == LockState::kRequested && !target.direct)
        target.lock = LockState::kGranted;
    return body.empty();
}

void Requester::wake_late_targets() {
    targets_.forget_idle();
    const Time now = Clock::now();
    passes_.check_overdue(now);
    for (Target* target : targets_.active) {
        if (!target->awaits_reply()) continue;
        if (target->wake_delay == Duration{}) {
            target->wake_delay = kFirstWake + kFirstWakePerTarget * targets_.active.size() +
                                 kFirstWakePerByte * in_flight_;
        } else if (now >= target->wake_at) {
            if (target->wake_delay == kLongestWake) notify(*target, Notice::kOverdue);
            messenger_.engine.wake(*target->peer);
            target->wake_delay = std::min(target->wake_delay * kWakeBackOff, kLongestWake);
        } else {
            continue;
        }
        target->wake_at = now + target->wake_delay;
    }
}

void Requester::lose(Target& target) {
    target.lost = true;
    target.status = Status::kLost;
    while (!target.expected.empty()) retire_first(target, Status::kLost);
    in_flight_ -= std::exchange(target.unconfirmed, 0);
    target.answered = target.asked;
    if (target.lock == LockState::kRequested && !target.direct) target.lock = LockState::kGranted;
}

}  // namespace openib::window
