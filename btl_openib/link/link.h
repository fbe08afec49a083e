// One connected RC queue pair to a peer: its state, its fence, and the accounts of its send queue
// and credits. Used under the data lock. docs/architecture.md has the state diagram.
#pragma once

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/link/credits.h"
#include "btl_openib/link/failure.h"
#include "btl_openib/link/queue_pair.h"
#include "btl_openib/status/board.h"
#include "btl_openib/verbs/send_queue.h"

namespace openib {

// What the handshake has agreed.
struct LinkTerms {
    Path path;
    uint64_t id = 0;  // names the link at both ends
    bool initiator = false;
};

// What the peer's hello adds.
struct RemoteEnd {
    uint32_t receive_payload = 0;
    uint32_t max_transfer = 0;
    uint32_t megabits = 0;  // of the slower of the two ports
    uint8_t device = 0;
    bool may_lack_receives = false;
    uint8_t queue_pairs = 1;  // that it takes to fill both ports
    RemoteAddress probe{};    // a word that we may read
    Segment probe_sink{};
};

class Channel;

class Link {
public:
    enum class State : uint8_t {
        kGreeting,  // waiting for the peer's hello
        kReady,
        kEvicting,  // takes no new data, and closes once both ends have none in flight
        kFailed,    // to be flushed
        kFlushing,
        kDestroying,  // flushing did not give every request back
        kFencing,     // our end can touch no memory any more; the peer must confirm the same
    };

    // What this link itself, and no other, has to tell the peer.
    enum Due : uint8_t {
        kHello = 1,
        kEvict = 2,
        kRejectEviction = 4,
        kRecall = 8,
        kSurrender = 16
    };

    static uint32_t link_number_of(uint64_t request_id) {
        return static_cast<uint32_t>(request_id) >> 2;
    }
    static uint32_t request_number_of(uint64_t request_id) { return request_id >> 32; }

    // The link only carries `channel`, for whoever reads its completions.
    Link(Domain& domain, Channel& channel, WorkItem& owner, std::shared_ptr<QueuePair> queue_pair,
         const LinkTerms& terms);
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    // Only at shutdown can it still have its queue pair. The lock must not be held then.
    ~Link();

    Channel& channel() const { return channel_; }
    Adapter& adapter() const { return adapter_; }
    uint8_t device() const { return device_; }
    const Path& path() const { return terms_.path; }
    uint64_t id() const { return terms_.id; }
    bool initiator() const { return terms_.initiator; }
    const RemoteEnd& remote() const { return remote_; }
    std::weak_ptr<void> slot() const { return queue_pair_->slot_in_use; }
    Time opened_at() const { return opened_at_; }

    State state() const { return state_; }
    bool alive() const { return state_ <= State::kEvicting; }
    bool was_ready() const { return was_ready_; }
    bool connected() const { return alive() && was_ready_; }
    // Both hellos are on their way, so notices can follow.
    bool greeted() const {
        return alive() && was_ready_ && !(due_ & kHello) && !eviction_is_agreed();
    }
    bool takes_data() const { return state_ == State::kReady && !(due_ & kHello); }
    // The peer may be using the queue pair.
    bool exposed() const { return state_ < State::kFencing && (was_ready_ || terms_.initiator); }
    void on_hello(const RemoteEnd& remote);

    uint8_t due() const { return due_; }
    void note_due(Due what) { due_ |= what; }
    void note_told(Due what);

    // Posting. Each gives false if the request was not taken: the link has failed, or is full.
    // A request is signalled when that is asked for or due.
    bool send(Segment fragment, bool signal, bool solicit);
    bool write(Segment bytes, RemoteAddress to, bool signal);
    // Never inline, so the processor does not touch the bytes.
    bool write_by_key(Segment bytes, RemoteAddress to, bool signal);
    bool read(Segment bytes, RemoteAddress from);
    // The same, for one whose completion is to prove that earlier writes have been placed.
    bool read_in_order(Segment bytes, RemoteAddress from);
    bool fetch_add(Segment result, RemoteAddress word, uint64_t addend);
    bool compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value);
    // Reads one word from the peer. Its completion proves that all before it has been placed.
    bool confirm() { return read_in_order(remote_.probe_sink, remote_.probe); }
    // Holds a registered buffer until the last request posted has completed.
    void hold_until_sent(Buffer* buffer);

    // Ring writes and short sends skip the accounts for as long as an allowance lasts.
    void prepare_ring_writes(uint32_t local_key, uint32_t remote_key);
    void allow_unsignalled(uint32_t most);
    uint32_t ring_allowance() const { return allowed_until_ - posted_; }
    void shorten_ring_allowance(uint32_t count) { allowed_until_ -= count; }
    bool may_write_ring() const { return posted_ != allowed_until_; }
    [[gnu::always_inline]] bool write_ring(const void* slot, size_t size, uint64_t to) {
        if (const int code = queue_.write_prepared(slot, size, to)) [[unlikely]]
            return on_refused_post(code);
        ++posted_;
        return true;
    }

    // It leaves the last credit for data to a send that can say so.
    bool may_send_short() const {
        return may_write_ring() && credits_.left() > Credits::kReserved + 1;
    }
    // From 16 to 128 bytes, which must fit inline.
    [[gnu::always_inline]] bool send_short(const void* fragment, uint32_t size) {
        if (const int code = queue_.send_short(fragment, size, kSendRequest | number_ << 2))
            [[unlikely]]
            return on_refused_post(code);
        ++posted_;
        credits_.spend();
        credits_.note_advertised();
        return true;
    }

    // Whether the bytes of the peer's writes reach memory in order. That takes a firmware command,
    // so `then` runs later, under the lock, and perhaps after the link has gone.
    void ask_if_ordered(std::function<void(bool)> then) const;

    uint32_t max_inline() const { return queue_.max_inline(); }
    uint32_t packet_size() const { return mtu_bytes(std::min(path().mtu, queue_pair_->mtu)); }
    bool fits_inline(size_t size) const { return queue_.fits_inline(size); }
    uint32_t free_slots() const { return depth_ - (posted_ - completed_); }
    bool has_room() const { return alive() && free_slots() > QueuePair::kReservedSlots; }
    bool takes_more_data() const {
        return takes_data() && free_slots() > QueuePair::kReservedSlots;
    }
    uint32_t last_request() const { return posted_; }
    bool is_placed(uint32_t request) const { return reached(confirmed_, request); }
    bool has_read_behind(uint32_t request) const { return reached(confirmable_, request); }
    // No read is under way, and none stands behind this request.
    bool needs_confirming(uint32_t request) const {
        return confirmed_ == confirmable_ && !has_read_behind(request) && alive() &&
               free_slots() > 1;
    }
    bool signalled_are_done() const { return reached(completed_, signalled_); }

    void on_send_completion(uint64_t request_id) {
        completed_ = request_number_of(request_id);
        if ((request_id & kRequestKinds) == kConfirmingRequest) confirmed_ = completed_;
        while (!held_.empty() && reached(completed_, held_.front()->request)) release(held_.pop());
    }
    // Takes the completion of a read straight from the queue, if that is next there and the back
    // end allows it. All completions that were polled before must have been handled.
    [[gnu::always_inline]] bool take_confirmation(unsigned polls) {
        const uint64_t id = alive() ? queue_.peek_completion(polls) : 0;
        if ((id & kRequestKinds) != kConfirmingRequest) return false;
        queue_.consume_peeked();
        on_send_completion(id);
        return true;
    }
    void on_flushed_send(uint64_t request_id) {
        if (request_number_of(request_id) == posted_) completed_ = posted_;
    }

    // Receiving. Each completion's buffer comes back through repost(), or after a delivery
    // through lend() and take_back().
    void on_receive_completion() {
        ++receives_completed_;
        credits_.note_used();
    }
    [[gnu::always_inline]] void repost(Buffer* buffer) {
        const bool renewed = credits_.renew();
        if (!shared_receives_) return repost_own(buffer);
        shared_receives_->repost(buffer);
        if (!renewed && !fenced_here()) [[unlikely]]
            shared_receives_->take_back(1);
    }
    void lend() { ++buffers_lent_; }
    void take_back(Buffer* buffer) {
        --buffers_lent_;
        repost(buffer);
    }
    const Credits& credits() const { return credits_; }
    void hear_credits(uint16_t granted) { credits_.hear(granted); }
    // The peer has used all its credits: it gets more, if the shared queue can spare them.
    void on_peer_starved();
    // Asks the peer to give back what it holds beyond `window`.
    void recall_credits(uint16_t window);
    // The two ends of that.
    uint16_t spare_credits() const {
        return credits_.left() - std::min<uint16_t>(credits_.left(), kLeastReceives + 1);
    }
    void surrender_credits(uint16_t count) { credits_.spend(count); }
    bool on_surrender(uint16_t count);

    // Probes the link, and fails it once it has been silent for `patience`. While we are `waiting`
    // for the peer, it is probed even if all that was posted has arrived. False if it is at rest.
    bool watch(Time now, Duration patience, bool waiting);
    Time silent_since() const { return silent_since_; }

    // Eviction. A peer can reject a request that is not `urgent`.
    void start_eviction(bool urgent);
    void on_peer_evicts();
    void cancel_eviction();
    bool evicts_urgently() const { return evicts_urgently_; }
    bool has_asked_to_evict() const { return evict_sent_; }
    bool peer_has_asked_to_evict() const { return evict_heard_; }
    bool eviction_is_agreed() const { return evict_sent_ && evict_heard_; }
    Time state_since() const { return state_since_; }

    // Records the first cause, and leaves the rest to the progress thread.
    void fail(Failure failure);
    const Failure& failure() const { return failure_; }
    // Takes a failed link a step towards kFencing. The caller must have polled the adapter dry
    // since it last changed. Gives the time by which to call again. At shutdown nothing needs to
    // come back, which spares the adapter a command.
    Time tear_down(Time now, bool shutting_down);
    void on_last_receive() {
        last_receive_seen_ = true;
        domain_.work.add_urgent(owner_);
    }

    // The fence. What a link carried may be sent again only once neither end can touch memory
    // through it, or something late could land on top of the replay.
    bool awaits_fence() const {
        return was_ready_ && !alive() && failure_.cause != Cause::kEvicted;
    }
    bool fenced_here() const { return state_ == State::kFencing; }
    bool fenced_by_peer() const { return fenced_by_peer_; }
    // The peer's end is fenced. With `asks`, it waits to hear the same of ours.
    void on_peer_fenced(bool asks);
    // True once, when that answer can be given.
    bool take_fence_answer() { return fenced_here() && std::exchange(owes_fence_answer_, false); }
    bool in_delivery() const { return buffers_lent_ != 0; }

    static status::Entries status();

private:
    template <class Post>
    bool post(uint64_t kind, bool signal, unsigned flags, Post post);
    bool post_read_in_order(Segment bytes, RemoteAddress from);
    bool read_behind_another(Segment bytes, RemoteAddress from);
    bool on_refused_post(int code);
    void repost_own(Buffer* buffer);
    void enter(State state);
    void start_flush();
    bool flushed() const;
    void destroy_queue_pair();
    void detach();

    // Hot fields first.
    uint32_t posted_ = 0;
    uint32_t allowed_until_ = 0;
    SendQueue queue_;
    uint32_t completed_ = 0;
    uint32_t confirmed_ = 0;    // requests up to here are placed at the peer
    uint32_t confirmable_ = 0;  // requests up to here have a read behind them
    uint32_t signalled_ = 0;
    const uint32_t depth_;
    const uint32_t signal_interval_;
    State state_ = State::kGreeting;
    uint8_t due_ = 0;
    const uint8_t device_;
    Credits credits_;
    uint32_t buffers_lent_ = 0;
    uint32_t receives_completed_ = 0;
    SharedReceives* const shared_receives_;
    RemoteEnd remote_;
    Queue<Buffer> held_;

    Domain& domain_;
    Channel& channel_;
    WorkItem& owner_;
    Adapter& adapter_;
    std::shared_ptr<QueuePair> queue_pair_;
    const LinkTerms terms_;
    const uint32_t number_;
    uint32_t own_receives_posted_;

    const Time opened_at_ = Clock::now();
    Time state_since_ = opened_at_;
    Time silent_since_ = kNever;
    uint32_t life_when_watched_ = 0;
    bool was_ready_ = false;
    bool evicts_urgently_ = false;
    bool evict_sent_ = false;
    bool evict_heard_ = false;

    Failure failure_;
    bool call_under_way_ = false;
    bool in_error_ = false;
    bool last_receive_seen_ = false;
    Time flush_deadline_{};
    bool fenced_by_peer_ = false;
    bool owes_fence_answer_ = false;
};

// The links to one peer, oldest first.
using Links = status::Rows<std::unique_ptr<Link>>;

template <class Post>
[[gnu::always_inline]] inline bool Link::post(uint64_t kind, bool signal, unsigned flags,
                                              Post post) {
    const uint32_t request = posted_ + 1;
    signal = signal || request - signalled_ >= signal_interval_;
    if (const int code = post(RequestTag{kind | number_ << 2 | uint64_t{request} << 32,
                                         flags | (signal ? IBV_SEND_SIGNALED : 0)})) [[unlikely]]
        return on_refused_post(code);
    if (allowed_until_ == posted_) allowed_until_ = request;
    posted_ = request;
    if (signal) signalled_ = request;
    if (kind == kConfirmingRequest) confirmable_ = request;
    return true;
}

[[gnu::always_inline]] inline bool Link::send(Segment fragment, bool signal, bool solicit) {
    // A reserved credit must come back even if the peer is outside MPI.
    solicit = solicit || credits_.left() <= Credits::kReserved;
    if (!post(kSendRequest, signal, solicit ? IBV_SEND_SOLICITED : 0,
              [&](RequestTag tag) { return queue_.send(fragment, tag); }))
        return false;
    credits_.spend();
    credits_.note_advertised();
    return true;
}

}  // namespace openib
