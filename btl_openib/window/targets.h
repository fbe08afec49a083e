// What an origin keeps for each rank that it has dealt with.
#pragma once

#include <cstdlib>
#include <memory>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/status/board.h"
#include "btl_openib/window/exposure.h"
#include "btl_openib/window/footprint.h"
#include "btl_openib/window/types.h"

namespace openib::window {

// Records that are reused, and never move.
template <class Item>
class Pool {
public:
    Item& take() {
        if (!free_) [[unlikely]]
            return grow();
        return *std::exchange(free_, free_->behind);
    }
    void give_back(Item& item) { item.behind = std::exchange(free_, &item); }

private:
    [[gnu::noinline]] Item& grow() { return *all_.emplace_back(std::make_unique<Item>()); }

    Item* free_ = nullptr;
    std::vector<std::unique_ptr<Item>> all_;
};

// Those of a pool's records that are under way, oldest first.
template <class Item>
struct Line {
    void push(Item& item) {
        item.behind = nullptr;
        (first ? last->behind : first) = &item;
        last = &item;
    }
    Item& pop() { return *std::exchange(first, first->behind); }

    Item* first = nullptr;
    Item* last = nullptr;
};

struct Expected;
struct Piece;

enum class LockState : uint8_t {
    kNone,
    kDeferred,   // it will travel with the next request
    kRequested,  // no request may follow until it is granted
    kGranted,
};

enum class PassState : uint8_t {
    kNone,
    kAwaited,
    kInUse,
    kInTheWay,  // in use, by a direct lock that must step aside unless its turn has come
};

struct Target {
    bool awaits_reply() const { return answered != asked; }
    bool has_open_requests() const { return last_access > answered; }
    bool has_open_transfers() const { return pieces.first; }
    bool uses_pass() const { return pass >= PassState::kInUse; }
    bool idle() const {
        return !awaits_reply() && unconfirmed == 0 && retired == started && status == Status::kOk &&
               lock != LockState::kDeferred;
    }

    uint32_t rank = 0;
    Peer* peer = nullptr;        // may be null if `direct`
    Exposure* direct = nullptr;  // this rank's or a neighbour's
    const Neighbour* neighbour = nullptr;
    Descriptor memory;
    bool described = false;

    LockState lock = LockState::kNone;
    uint8_t lock_mode = 0;    // a request's flag; 0 under MPI_MODE_NOCHECK
    Hold hold = Hold::kNone;  // of a direct target
    PassState pass = PassState::kNone;
    bool overstays = false;  // its use of the pass has kept another thread waiting too long
    std::thread::id locker;
    bool in_access_group = false;
    bool active = false;  // it is in Targets::active
    bool lost = false;
    Status status = Status::kOk;  // for the next synchronisation to report

    // Requests that want a reply are counted from 1, and answered in order.
    uint64_t asked = 0;
    uint64_t answered = 0;
    uint64_t last_fetch = 0;
    uint64_t last_access = 0;  // the reply that will show all our accesses to have been applied
    Footprint requested;       // numbered in the same way
    size_t unconfirmed = 0;    // the cost of the requests since the last that wanted a reply
    Line<Expected> expected;
    Duration wake_delay{};  // 0 until the wait is noticed
    Time wake_at;

    // Transfers are counted from 1. They end in any order, and retire in order.
    uint64_t started = 0;
    uint64_t retired = 0;
    uint64_t last_borrowing = 0;  // the last that uses the application's buffer
    Line<Piece> pieces;
    // A transfer enters this only if another operation finds it under way.
    Footprint transferred;
    uint64_t noted = 0;  // the last that has
    Piece* noted_piece = nullptr;
};

// All of an origin's state is under `lock`, which the progress thread takes for replies.
class Targets {
public:
    // All four outlive it.
    Targets(Engine& engine, Runner& runner, const Setup& setup, Exposure& own);
    Targets(const Targets&) = delete;
    Targets& operator=(const Targets&) = delete;
    ~Targets();

    // Null for a rank that has not been dealt with.
    Target* find(uint32_t rank) const { return by_rank_[rank]; }
    // May drop the lock for a while. A target that cannot be reached is `lost`.
    Target& get(uint32_t rank) { return by_rank_[rank] ? *by_rank_[rank] : add(rank); }
    const status::Rows<std::unique_ptr<Target>>& all() const { return all_; }
    // Gives a direct target its peer, in the same way.
    void reach(Target& target);

    void activate(Target& target) {
        if (!std::exchange(target.active, true)) active.push_back(&target);
    }
    void forget_idle();

    // Ends one part of a request.
    void finish(Request& request, Status status) {
        if (status != Status::kOk) request.status = status;
        if (--request.unfinished == 0) finished.push(&request);
    }

    SpinLock lock;
    std::vector<Target*> active;  // at least those that are not idle
    Queue<Request> finished;
    std::vector<Descriptor> descriptors;  // of all ranks; if empty, each is asked when needed

    static status::Entries status();

private:
    Target& add(uint32_t rank);

    Engine& engine_;
    Runner& runner_;
    const Setup& setup_;
    Exposure& own_;
    // From calloc, so that a large window takes memory only for the ranks in use.
    std::unique_ptr<Target*[], decltype(&std::free)> by_rank_;
    status::Rows<std::unique_ptr<Target>> all_;
    std::vector<std::unique_ptr<Exposure>> neighbours_;
};

}  // namespace openib::window
