#include "btl_openib/path/channel.h"

#include <fmt/format.h>

namespace openib {

TransferQueue& Channel::open_transfers() {
    if (!transfers_) [[unlikely]] {
        transfers_ =
            std::make_unique<TransferQueue>(set_.resources, links_, contact_, notices_, is_self_);
    }
    return *transfers_;
}

bool Channel::is_busy() const {
    return sender_.blocked() || has_transfers() || (transfers_ && transfers_->software.serving());
}

bool Channel::awaits_adapter() const {
    const bool transfers_wait =
        has_transfers() && (background_transfers_ || transfers_->blocked() || is_self_);
    return connected() && (notices_.pending() ||
                           (open() && (transfers_wait || (sender_.blocked() && !sender_.held()))));
}

// Datagrams take over from a link that has been evicted, but not from one that has failed.
bool Channel::needs_link() const {
    const Link* bound = sender_.link();
    return has_transfers() ||
           (!sender_.idle() &&
            (!takes_datagrams() || (bound && bound->failure().cause != Cause::kEvicted)));
}

void Channel::set_gate(Gate gate) {
    gate_ = gate;
    if (gate == Gate::kOpen || gate == Gate::kGone) on_way_changed();
    if (gate != Gate::kOpen) sender_.close_fast_path();
}

void Channel::send_short(uint8_t tag, size_t size) {
    if (!sender_.send_short(tag, size, set_.resources.counters)) [[unlikely]]
        pump();
}

void Channel::send_short_datagram(uint8_t tag, size_t size) {
    ++set_.resources.counters.datagram_messages;
    std::atomic_signal_fence(std::memory_order_seq_cst);  // as in Sender::seal()
    set_.resources.counters.datagram_bytes += size;
    datagrams_.send_short(set_.datagrams, ends(), tag, size);
    list();
}

void Channel::post() {
    if (open()) [[likely]] {
        if (!sender_.link() && !links_.empty() && !is_self_) [[unlikely]] {
            notices_.pump(set_.resources, links_, receiver_);  // hellos go first
            if (Link* link = fastest_link(links_)) sender_.bind(*link);
            on_way_changed();
        }
        sender_.pump();
        if (const uint64_t seed = sender_.take_returned_ring()) [[unlikely]]
            notices_.queue(Kind::kRingReturn, bytes_of(Subject{seed}));
        if (transfers_) transfers_->pump();
        if (datagrams_.has_address() && (!sender_.link() || datagrams_.owes_ack()))
            post_datagrams();
    }
    notices_.pump(set_.resources, links_, receiver_);
}

void Channel::post_datagrams() {
    if (!sender_.link()) {
        too_large_for_datagrams_ = too_large_for_datagrams_ && !sender_.all_acknowledged();
        if (!too_large_for_datagrams_ && !datagrams_.send_data(set_.datagrams, ends()) &&
            !std::exchange(waits_for_port_, true))
            set_.waiting_for_port.push_back(this);
        judge_traffic();
        if (!too_large_for_datagrams_ && (sender_.has_short_slots() || !sender_.idle()))
            datagrams_.open_short_way(sender_);
    }
    datagrams_.send_ack(set_.datagrams, ends(), false);
}

void Channel::note_large_message() {
    if (!on_datagrams_) return;
    traffic_when_judged_ -= kDefaultPromotionThreshold;
    judge_traffic();
}

void Channel::judge_traffic() {
    if (traffic() - traffic_when_judged_ < set_.resources.domain.config.promotion_threshold) return;
    traffic_when_judged_ = traffic();
    if (on_datagrams_ && links_.empty()) report(event::Busy{});
}

void Channel::pump() {
    post();
    watch();
    // Atomics that this process serves to others must finish while the application is away.
    const bool transfers_wait = transfers_ && (transfers_->blocked() || transfers_->lacks_rails ||
                                               (is_self_ && !transfers_->idle()));
    const bool needs_timer = (!sender_.link() && !sender_.idle()) || datagrams_.owes_ack();
    if (!sender_.blocked() && !transfers_wait && !needs_timer && !notices_.pending()) return;
    list();
    if (asked_for_link_) return;
    asked_for_link_ = connected() ? transfers_ && transfers_->lacks_rails : needs_link();
    if (asked_for_link_) report(event::NeedsLink{});
}

Time Channel::tend(Time now, bool moved) {
    const bool closing = set_.closing();
    asked_for_link_ = false;
    if (sender_.blocked() || closing) absorb_ring();
    post();
    background_transfers_ = background_transfers_ && has_transfers();
    if (owes_wake_) wake_behind_messages();
    const bool waits = closing ? !sender_.idle() : sender_.blocked() && !moved && !sender_.held();
    if (waits && sender_.link() && sender_.take_turn_to_solicit()) notices_.solicit(closing);
    if (!datagrams_.has_address()) return kNever;

    const Time due = datagrams_.on_timer(set_.datagrams, ends(), now, closing);
    post_datagrams();
    datagrams_.send_ack(set_.datagrams, ends(), true);
    if (sender_.link() || sender_.idle()) return due;
    const Timeouts& timeouts = set_.resources.domain.timeouts;
    return std::min(due, now + (datagrams_.polls() ? timeouts.retransmit / 3 : timeouts.watch));
}

void Channel::set_watched(bool watched) {
    watched_ = watched;
    // The short way of datagrams can stay open, since it puts the channel on the work list itself.
    if (!watched && sender_.link()) sender_.close_fast_path();
}

void Channel::ask_for_acknowledgement() {
    absorb_ring();
    sender_.pump();
    if (!sender_.idle()) notices_.solicit(set_.closing());
}

void Channel::wake_behind_messages() {
    datagrams_.wake_peer();
    owes_wake_ = sender_.blocked();
    if (owes_wake_ || !sender_.link()) return;
    notices_.heard_on(*sender_.link());
    notices_.solicit(set_.closing());
}

void Channel::absorb_ring() {
    if (const auto ack = receiver_.absorb_ring(inbox())) {
        sender_.merge_ack(*ack);
        pause_if_overfull();
    }
}

void Channel::pause_if_overfull() {
    if (!set_.resources.mailbox.overfull() || receiver_.pausing || peer_is_closing_ ||
        set_.closing()) [[likely]]
        return;
    receiver_.pausing = true;
    set_.pausing.push_back(this);
    if (connected()) notices_.acknowledge();
}

void Channel::resume() {
    receiver_.pausing = false;
    if (connected()) {
        notices_.acknowledge();
    } else if (datagrams_.has_address()) {
        datagrams_.acknowledge_now();
    }
    pump();
}

void Channel::reject(Link* link, const char* what) {
    std::string detail = fmt::format("the peer sent {}", what);
    if (!link) link = fastest_link(links_);
    if (link) return link->fail({Cause::kProtocol, std::move(detail)});
    report(event::Broken{std::move(detail)});
}

bool Channel::lacks_way() const {
    const Destination* to = datagrams_.address().destination;
    return open() && (to ? !to->port.port().active && !sender_.idle() : sender_.blocked()) &&
           !sender_.link() && !fastest_link(links_);
}

void Channel::aim_datagrams(const Path& path) {
    const bool moves = datagrams_.has_address();
    aim({set_.datagrams.destination_of(path, contact_.host_card().datagram_mtu),
         contact_.datagram_qpn(path.remote_port)});
    if (moves) datagrams_.start_afresh(sender_);
    if (sender_.blocked()) pump();
}

void Channel::aim(DatagramAddress address) {
    if (!address.destination) return;
    datagrams_.aim_at(address);
    if (!sender_.link()) sender_.give_up_short_slots();
    asked_for_link_ = false;
    set_.note_use();
    on_way_changed();
}

void Channel::on_way_changed() {
    const Destination* to = datagrams_.address().destination;
    const bool in_use = to && !sender_.link() && open();
    too_large_for_datagrams_ =
        in_use && sender_.largest_kept() > DatagramStream::room_in(to->path.mtu);
    if (std::exchange(on_datagrams_, in_use) == in_use) return;
    set_.resources.counters.datagram_peers += in_use ? 1 : -1;
    if (in_use) report(event::UsesDatagrams{to->path});
}

void Channel::on_port_has_room() {
    waits_for_port_ = false;
    pump();
}

std::optional<Path> Channel::datagram_path() const {
    const DatagramAddress address = datagrams_.address();
    if (!address.destination) return std::nullopt;
    Path path = address.destination->path;
    path.remote_datagram_qpn = address.qpn;
    return path;
}

// It names the address that it is aimed at, for the answer to come from.
void Channel::ping(const Path& path) {
    Destination* to = set_.datagrams.destination_of(path, contact_.host_card().datagram_mtu);
    if (!to || !to->port.port().active) return;
    set_.datagrams.send({to, contact_.datagram_qpn(path.remote_port)}, contact_.secret, handle_,
                        header_for(Kind::kPing), bytes_of(path.remote_gid));
}

void Channel::add_link(const std::shared_ptr<QueuePair>& queue_pair, const LinkTerms& terms) {
    links_.push_back(
        std::make_unique<Link>(set_.resources.domain, *this, work_, queue_pair, terms));
    set_.note_use();
    pump();
}

bool Channel::drain(const Link& link) {
    const bool unacknowledged = sends_messages_on(link) && !sender_.all_acknowledged();
    if (unacknowledged && sender_.take_turn_to_solicit()) notices_.solicit(set_.closing());
    return !unacknowledged && !(transfers_ && transfers_->in_flight_on(link));
}

std::optional<std::string> Channel::on_fenced_here(const Link& link) {
    notices_.forget(link);
    if (gate_ == Gate::kLeaving && link.was_ready()) notices_.queue(Kind::kGoodbye);
    return open() && transfers_ ? transfers_->beyond_recovery(link) : std::nullopt;
}

void Channel::repeat_questions() {
    for (const auto& link : links_) {
        if (link->awaits_fence() && link->fenced_here() && !link->fenced_by_peer())
            notices_.queue(Kind::kFence, bytes_of(Subject{link->id()}));
    }
    if (transfers_) transfers_->software.repeat();
}

void Channel::remove_link(const Link& link) {
    if (sends_messages_on(link)) {
        sender_.unbind();
        on_way_changed();
    }
    sender_.allow_soliciting();  // the acknowledgement that we asked for may be lost
    notices_.forget(link);
    if (transfers_) transfers_->withdraw(link);
    evictions_ += open() && link.was_ready() && link.failure().cause == Cause::kEvicted;
    links_.edit([&](auto& links) {
        links.erase(std::ranges::find(links, &link, &std::unique_ptr<Link>::get));
    });
    if (links_.empty()) traffic_when_judged_ = traffic();
}

// Copying can block, so it starts from the mailbox, with an empty message.
void Channel::divert_stranded() {
    transfers_->divert_stranded();
    set_.resources.mailbox.post_copy(peer_, kDetourTag, {});
}

bool Channel::say_goodbye() {
    if (connected()) {
        notices_.queue(Kind::kGoodbye);
        return true;
    }
    const DatagramPort& port = datagrams_.address().destination->port;
    if (port.full() && port.port().active) return false;
    datagrams_.send_notice(set_.datagrams, ends(), Kind::kGoodbye);
    return true;
}

void Channel::on_goodbye(uint32_t received) {
    sender_.merge_ack(received);
    sender_.sift_backlog();
}

bool Channel::is_pinned_by_transfers() const {
    if (!transfers_) return false;
    return (set_.resources.mailbox.in_background_call && transfers_->has_diverted()) ||
           (transfers_->software.serving() && !set_.closing());
}

void Channel::close(bool heard_goodbye) {
    if (transfers_) transfers_->close();
    if (lost_ || set_.closing()) {
        drop_messages();
    } else if (heard_goodbye) {
        sender_.sift_numbered();
    }
    receiver_.restart(set_.resources.mailbox, receiver_.next());
}

bool Channel::restart(uint64_t secret) {
    contact_ = {};
    contact_.secret = secret;
    receiver_.restart(set_.resources.mailbox, kFirstSequence);
    datagrams_ = {};
    transfers_.reset();
    peer_is_closing_ = asked_for_link_ = false;
    traffic_when_judged_ = 0;
    return sender_.restart(kFirstSequence);
}

}  // namespace openib
