// What an origin keeps for each rank that it has dealt with.
#pragma once

#include <boost/intrusive/slist.hpp>
#include <cstdlib>
#include <deque>
#include <memory>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/status/board.h"
#include "btl_openib/window/exposure.h"
#include "btl_openib/window/footprint.h"
#include "btl_openib/window/types.h"

namespace openib::window {

using Hook =
    boost::intrusive::slist_base_hook<boost::intrusive::link_mode<boost::intrusive::normal_link>>;
template <class Item, bool kHasBack = true>
using List = boost::intrusive::slist<Item, boost::intrusive::base_hook<Hook>,
                                     boost::intrusive::cache_last<kHasBack>,
                                     boost::intrusive::constant_time_size<false>>;

// Records that are reused, and never move. Boost's object_pool takes linear time to free one.
template <class Item>
class Pool {
public:
    Item& append_to(List<Item>& list) {
        if (free_.empty()) [[unlikely]]
            free_.push_front(all_.emplace_back());
        Item& item = free_.front();
        free_.pop_front();
        list.push_back(item);
        return item;
    }
    void recycle_first_of(List<Item>& list) {
        list.pop_front_and_dispose([this](Item* item) { free_.push_front(*item); });
    }

private:
    std::deque<Item> all_;
    List<Item, false> free_;
};

struct Expected;
struct OpenTransfer;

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
    bool has_open_transfers() const { return retired != started || !shorts.idle(); }
    bool uses_pass() const { return pass >= PassState::kInUse; }
    bool idle() const {
        return !awaits_reply() && unconfirmed == 0 && !has_open_transfers() &&
               !shorts.has_failed() && status == Status::kOk && lock != LockState::kDeferred;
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
    List<Expected> expected;
    Duration wake_delay{};  // 0 until the wait is noticed
    Time wake_at;

    // Transfers are counted from 1. They end in any order, and retire in order.
    uint64_t started = 0;
    uint64_t retired = 0;
    uint64_t last_borrowing = 0;  // the last that uses the application's buffer
    List<OpenTransfer> transfers;
    Footprint transferred;

    // Short puts and gets are counted apart.
    ShortTransfers shorts{memory.key};
    uint64_t last_short_get = 0;
    Footprint touched_by_shorts;
};

// All of an origin's state is under `lock`, which the background thread takes for replies.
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
