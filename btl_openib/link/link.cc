#include "btl_openib/link/link.h"

#include <fmt/format.h>

namespace openib {
namespace {

constexpr uint32_t kLongestSignalInterval = 128;
// In a small job, a link starts with this many more receives than the least.
constexpr uint16_t kFirstLoan = 16;
constexpr uint32_t kMostLinksWithFirstLoan = 8;
// For adapters that flush nothing, or send no event for the last receive. There, destroying the
// queue pair is what fences it.
constexpr auto kLongestFlush = std::chrono::milliseconds(100);

#ifdef __x86_64__
constexpr bool kKeepsLoadsInOrder = true;
#else
constexpr bool kKeepsLoadsInOrder = false;
#endif

// Some providers refuse all posts to a queue pair that has failed. Its completions then say why.
Failure refusal(const char* call, int code) {
    return {code == EINVAL ? Cause::kFlushed : Cause::kBroken,
            fmt::format("{}: {}", call, std::generic_category().message(code))};
}

}  // namespace

Link::Link(Domain& domain, Channel& channel, WorkItem& owner, std::shared_ptr<QueuePair> queue_pair,
           const LinkTerms& terms)
    : queue_(queue_pair->queues(), queue_pair->adapter.ignores_inline ? 0 : queue_pair->max_inline),
      depth_(queue_pair->send_depth),
      signal_interval_(
          std::clamp((depth_ - QueuePair::kReservedSlots) / 2, 1U, kLongestSignalInterval)),
      // iWARP demands that the initiator speaks first.
      due_(terms.initiator ? kHello : 0),
      device_(queue_pair->adapter.device.index),
      credits_(std::max<size_t>(queue_pair->own_receives.size(), kLeastReceives)),
      shared_receives_(queue_pair->adapter.shared_receives()),
      domain_(domain),
      channel_(channel),
      owner_(owner),
      adapter_(queue_pair->adapter),
      queue_pair_(std::move(queue_pair)),
      terms_(terms),
      number_(adapter_.add(*this, queue_pair_->qpn)),
      own_receives_posted_(queue_pair_->own_receives.size()) {
    if (shared_receives_ && domain.budget.likely_links <= kMostLinksWithFirstLoan)
        credits_.widen(shared_receives_->lend(kFirstLoan));
}

Link::~Link() {
    enter(State::kFencing);
    if (queue_pair_ && adapter_.link_with_number(number_) == this) {
        queue_pair_->destroy();
        detach();
    }
    // Its receive buffers may have been in a delivery until now.
    if (queue_pair_) {
        domain_.control.offload({CallQueue::Kind::kDestroy, path().local_port},
                                [doomed = std::move(queue_pair_)] {});
    }
}

void Link::enter(State state) {
    domain_.counters.connections -= connected();
    state_ = state;
    was_ready_ = was_ready_ || state == State::kReady;
    domain_.counters.connections += connected();
    allowed_until_ = posted_;
    if (state <= State::kFailed) state_since_ = Clock::now();
}

void Link::on_hello(const RemoteEnd& remote) {
    remote_ = remote;
    if (!terms_.initiator) note_due(kHello);
    enter(State::kReady);
    domain_.work.add_urgent(owner_);
}

void Link::note_told(Due what) {
    due_ &= ~what;
    evict_sent_ = evict_sent_ || what == kEvict;
}

bool Link::write(Segment bytes, RemoteAddress to, bool signal) {
    return post(
        kSendRequest, signal, 0, [&](RequestTag tag) __attribute__((always_inline)) {
            return queue_.write(bytes, to, tag);
        });
}

bool Link::write_by_key(Segment bytes, RemoteAddress to, bool signal) {
    return post(kSendRequest, signal, 0,
                [&](RequestTag tag) { return queue_.write_by_key(bytes, to, tag); });
}

bool Link::read(Segment bytes, RemoteAddress from) {
    return post(
        kConfirmingRequest, true, 0, [&](RequestTag tag) __attribute__((always_inline)) {
            return queue_.read(bytes, from, tag);
        });
}

[[gnu::always_inline]] inline bool Link::post_read_in_order(Segment bytes, RemoteAddress from) {
    return post(
        kConfirmingRequest, true, 0, [&](RequestTag tag) __attribute__((always_inline)) {
            return queue_.read_in_order(bytes, from, tag);
        });
}

bool Link::read_in_order(Segment bytes, RemoteAddress from) {
    if (queue_.needs_leading_read()) [[unlikely]]
        return read_behind_another(bytes, from);
    return post_read_in_order(bytes, from);
}

// A failed link has nothing left to prove, and may have only one slot.
[[gnu::noinline]] bool Link::read_behind_another(Segment bytes, RemoteAddress from) {
    const auto leading_read = [&](RequestTag tag) {
        return queue_.read(remote_.probe_sink, remote_.probe, tag);
    };
    return (!alive() || post(kSendRequest, false, 0, leading_read)) &&
           post_read_in_order(bytes, from);
}

bool Link::fetch_add(Segment result, RemoteAddress word, uint64_t addend) {
    return post(kConfirmingRequest, true, 0,
                [&](RequestTag tag) { return queue_.fetch_add(result, word, addend, tag); });
}

bool Link::compare_swap(Segment result, RemoteAddress word, uint64_t compare, uint64_t value) {
    return post(kConfirmingRequest, true, 0, [&](RequestTag tag) {
        return queue_.compare_swap(result, word, compare, value, tag);
    });
}

void Link::hold_until_sent(Buffer* buffer) {
    buffer->request = posted_;
    held_.push(buffer);
}

void Link::prepare_ring_writes(uint32_t local_key, uint32_t remote_key) {
    queue_.prepare_writes(local_key, remote_key, kSendRequest | number_ << 2);
}

void Link::allow_unsignalled(uint32_t most) {
    allowed_until_ = posted_;
    if (!takes_data() || !has_room()) return;
    allowed_until_ += std::min({most, free_slots() - QueuePair::kReservedSlots,
                                signal_interval_ - 1 - (posted_ - signalled_)});
}

void Link::ask_if_ordered(std::function<void(bool)> then) const {
    const auto ask = [&lock = domain_.lock, own = queue_pair_, then = std::move(then)] {
        bool ordered = false;
        own->use([&](ibv_qp* qp) {
            ordered =
                kKeepsLoadsInOrder && ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, 0) == 1;
        });
        const std::lock_guard hold(lock);
        then(ordered);
    };
    domain_.control.offload({CallQueue::Kind::kCommands, path().local_port}, ask);
}

bool Link::on_refused_post(int code) {
    allowed_until_ = posted_;
    code = error_of(code);
    if (code == ENOMEM || code == EAGAIN) {
        domain_.work.add(owner_);
    } else {
        if (code == EACCES) domain_.verbs_are_forbidden = true;
        fail(refusal("ibv_post_send", code));
    }
    return false;
}

void Link::repost_own(Buffer* buffer) {
    if (!alive()) return;
    if (const int code = queue_pair_->queues().receives().post(receive_into(*buffer, device_))) {
        fail(refusal("ibv_post_recv", error_of(code)));
    } else {
        ++own_receives_posted_;
    }
}

void Link::on_peer_starved() {
    if (shared_receives_ && alive() && credits_.room_to_double() != 0)
        credits_.widen(shared_receives_->lend(credits_.room_to_double()));
}

void Link::recall_credits(uint16_t window) {
    if (!greeted() || credits_.window() - credits_.surplus() <= window) return;
    credits_.narrow_to(window);
    note_due(kRecall);
    domain_.work.add(owner_);
}

bool Link::on_surrender(uint16_t count) {
    if (!shared_receives_ || count > credits_.outstanding()) return false;
    for (; count != 0 && alive(); --count) {
        credits_.note_used();
        if (!credits_.renew()) shared_receives_->take_back(1);
    }
    return true;
}

bool Link::watch(Time now, Duration patience, bool waiting) {
    // A send's completion proves nothing on iWARP, where it only means that TCP has the bytes.
    if ((waiting || posted_ != confirmable_) && confirmed_ == confirmable_ && free_slots() > 1)
        confirm();
    const uint32_t life = completed_ + receives_completed_;
    const bool lives = std::exchange(life_when_watched_, life) != life;
    // A request that waits for a receive holds the probe up. The adapter can tell that from a dead
    // path, unless it is set to retry for good.
    const bool left_to_adapter =
        remote_.may_lack_receives && domain_.config.queue_pair.ack_timeout != 0;
    if (confirmed_ == posted_) {
        silent_since_ = kNever;
    } else if (lives || silent_since_ == kNever) {
        silent_since_ = now;
    } else if (now - silent_since_ > patience && !left_to_adapter) {
        fail({Cause::kTimeout, fmt::format("no answer for {:g} s (btl_openib_link_timeout)",
                                           seconds_of(domain_.timeouts.link))});
    }
    return silent_since_ != kNever;
}

void Link::start_eviction(bool urgent) {
    evicts_urgently_ = evicts_urgently_ || urgent;
    if (state_ != State::kReady) return;
    enter(State::kEvicting);
    domain_.work.add_urgent(owner_);
}

void Link::on_peer_evicts() {
    start_eviction(true);
    evict_heard_ = true;
    domain_.work.add_urgent(owner_);
}

void Link::cancel_eviction() {
    if (state_ != State::kEvicting || evict_heard_) return;
    evict_sent_ = evicts_urgently_ = false;
    enter(State::kReady);
}

void Link::fail(Failure failure) {
    // A failed completion explains the event or the flush that came before it.
    const bool explains =
        failure.is_fatal() ? !failure_.is_fatal()
                           : failure.cause > Cause::kFlushed && failure_.cause == Cause::kFlushed;
    if (!alive() && (!explains || fenced_here() || failure_.cause == Cause::kEvicted)) return;
    // Nothing of ours has been in flight since we asked to evict it.
    if (evict_sent_ && !failure.is_fatal()) failure = {Cause::kEvicted};
    failure_ = std::move(failure);
    if (!alive()) return;
    enter(State::kFailed);
    domain_.work.add_urgent(owner_);
}

void Link::on_peer_fenced(bool asks) {
    fail({Cause::kPeerClosed});
    fenced_by_peer_ = true;
    owes_fence_answer_ = asks;
    domain_.work.add_urgent(owner_);
}

Time Link::tear_down(Time now, bool shutting_down) {
    if (call_under_way_) return kNever;
    if (state_ == State::kFailed) {
        shutting_down ? destroy_queue_pair() : start_flush();
    } else if (state_ == State::kDestroying || (state_ == State::kFlushing && flushed())) {
        detach();
        enter(State::kFencing);
        // A driver can take seconds over one whose packets wait for a dead wire.
        domain_.control.offload({CallQueue::Kind::kDestroy, path().local_port},
                                [doomed = queue_pair_] { doomed->destroy(); });
    } else if (state_ == State::kFlushing && now >= flush_deadline_) {
        destroy_queue_pair();
    } else if (state_ == State::kFlushing) {
        return std::min(flush_deadline_, now + std::chrono::milliseconds(2));
    }
    return kNever;
}

void Link::start_flush() {
    enter(State::kFlushing);
    call_under_way_ = true;
    domain_.control.offload({CallQueue::Kind::kFlush, path().local_port}, [this,
                                                                           own = queue_pair_] {
        const bool in_error = own->flush();
        const std::lock_guard hold(domain_.lock);
        call_under_way_ = false;
        in_error_ = in_error;
        const bool worth_waiting = in_error && !adapter_.dead && (was_ready_ || posted_ != 0);
        // Its completion marks the end of the unsignalled requests.
        const bool refused = worth_waiting && was_ready_ && free_slots() != 0 && !confirm();
        flush_deadline_ = Clock::now() + (worth_waiting && !refused ? kLongestFlush : Duration{});
        domain_.work.add_urgent(owner_);
    });
}

// The adapter has given back every request, so it can touch none of our memory for this link.
bool Link::flushed() const {
    return in_error_ && completed_ == posted_ &&
           (shared_receives_ ? last_receive_seen_ : receives_completed_ == own_receives_posted_);
}

void Link::destroy_queue_pair() {
    enter(State::kDestroying);
    call_under_way_ = true;
    domain_.control.offload({CallQueue::Kind::kFlush, path().local_port},
                            [this, own = queue_pair_] {
                                own->destroy();
                                const std::lock_guard hold(domain_.lock);
                                call_under_way_ = false;
                                domain_.work.add_urgent(owner_);
                            });
}

void Link::detach() {
    adapter_.remove(*this, queue_pair_->qpn, number_);
    if (shared_receives_) shared_receives_->take_back(credits_.window() - kLeastReceives);
    while (Buffer* buffer = held_.pop()) release(buffer);
}

status::Entries Link::status() {
    const auto row = status::kRow<Link>;
    const auto path = row / &Link::terms_ / &LinkTerms::path;
    return {label("state", row / &Link::state_,
                  {"greeting", "ready", "parking", "failed", "flushing", "destroying", "fencing"}),
            number("port", path / &Path::local_port),
            number("remote_port", path / &Path::remote_port),
            difference("requests_in_flight", row / &Link::posted_, row / &Link::confirmed_)};
}

}  // namespace openib
