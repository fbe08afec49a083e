// One peer's data path: the numbered stream in both directions, on whichever way it has, and the
// puts and gets. Used under the data lock.
#pragma once

#include "btl_openib/path/channel_set.h"
#include "btl_openib/path/datagram_stream.h"
#include "btl_openib/path/notices.h"
#include "btl_openib/path/transfer_queue.h"

namespace openib {

// A job can have 100,000 of these, so what only some of them need is allocated apart.
class Channel final : public ChannelControl {
public:
    // Which rings of the peer's we have been offered, and how near it is to earning one of ours.
    struct RingAccount {
        uint64_t newest_offer = 0;
        int32_t small_messages = 0;
        bool awaits_mirror = false;
    };

    Channel(ChannelSet& set, Peer& peer, ProcessName name, uint32_t handle)
        : sender_(set.resources, receiver_),
          is_self_(name == set.datagrams.self()),
          handle_(handle),
          peer_(peer),
          set_(set),
          work_(name) {}
    Channel(const Channel&) = delete;
    Channel& operator=(const Channel&) = delete;
    ~Channel() = default;

    Peer& peer() const { return peer_; }
    ProcessName name() const { return work_.peer(); }
    Sender& sender() { return sender_; }
    Receiver& receiver() { return receiver_; }
    Notices& notices() { return notices_; }
    DatagramStream& datagrams() { return datagrams_; }
    RingAccount& ring_account() { return ring_account_; }
    TransferQueue* transfers() const { return transfers_.get(); }  // null until the first
    TransferQueue& open_transfers();
    Receiver::Inbox inbox() const { return {set_.resources.mailbox, peer_}; }
    DatagramStream::Ends ends() { return {sender_, receiver_, contact_.secret, handle_}; }

    Gate gate() const { return gate_; }
    bool open() const { return gate_ == Gate::kOpen; }
    bool lost() const { return lost_; }
    void note_lost() { lost_ = true; }
    bool watched() const { return watched_; }
    bool connected() const { return std::ranges::any_of(links_, &Link::connected); }
    bool takes_datagrams() const { return datagrams_.has_address() && !too_large_for_datagrams_; }
    bool on_datagrams() const { return on_datagrams_; }
    uint32_t evictions() const { return evictions_; }
    // For completions: nothing waits to be posted, acknowledged or freed.
    bool only_transfers_wait() const {
        return open() && !is_self_ && transfers_ && !transfers_->blocked() &&
               !sender_.eager_for_acks() && notices_.quiet(receiver_);
    }

    template <class What>
    void report(What what) {
        set_.report({name(), std::move(what)});
    }
    // For a message that has been written to Sender::short_place(), with a link and without.
    void send_short(uint8_t tag, size_t size);
    void send_short_datagram(uint8_t tag, size_t size);
    // Posts what can be posted, and leaves the rest to the progress thread.
    void pump();
    // Has the progress thread watch the links for as long as they are in use.
    void watch() {
        if (!watched_) [[unlikely]] {
            watched_ = true;
            list();
        }
    }
    void list() { set_.resources.domain.work.add(work_); }

    // Has the peer read our messages even if it is outside MPI, once all have been posted.
    void wake_behind_messages();
    void owe_wake() { owes_wake_ = true; }
    // The progress thread then sees the transfers end, wherever the application is.
    void finish_transfers_in_background() { background_transfers_ = true; }
    // A large message counts as so many datagrams that, by default, it earns a link.
    void note_large_message();

    void aim(DatagramAddress address);
    void on_port_has_room();
    // Moves what its ring holds to the mailbox.
    void absorb_ring();
    // A full mailbox pauses whoever adds to it, until the application has read half.
    void pause_if_overfull();
    void resume();
    // It waits for our acknowledgements in order to finalize, so it is never paused.
    void on_peer_closing() {
        peer_is_closing_ = true;
        receiver_.pausing = false;
    }
    // For what no correct peer sends.
    void reject(Link* link, const char* what);
    bool waits_in_a_line() const { return work_.is_listed() || waits_for_port_; }
    // At shutdown, without the lock.
    void destroy_links() {
        links_.edit([](auto& links) { links.clear(); });
    }

    Contact& contact() override { return contact_; }
    const Links& links() const override { return links_; }
    WorkItem& work_item() override { return work_; }
    uint32_t index() const override { return handle_; }
    bool has_messages() const override { return !sender_.idle(); }
    bool has_foreground_messages() const override { return sender_.has_foreground(); }
    bool has_transfers() const override { return transfers_ && !transfers_->idle(); }
    bool has_notices() const override { return notices_.pending(); }
    bool is_paused() const override { return sender_.paused(); }
    bool is_busy() const override;
    bool awaits_adapter() const override;
    bool needs_link() const override;
    uint32_t work_done() const override { return sender_.acknowledged() + pieces_finished(); }
    uint32_t traffic() const override {
        return sender_.next() + receiver_.next() - 2 * kFirstSequence + pieces_finished();
    }
    uint32_t stream_position() const override { return receiver_.next() + sender_.acknowledged(); }
    uint32_t received() const override { return receiver_.next(); }
    void set_gate(Gate gate) override;
    void post() override;
    Time tend(Time now, bool moved) override;
    void set_watched(bool watched) override;
    void ask_for_acknowledgement() override;
    bool lacks_way() const override;
    void aim_datagrams(const Path& path) override;
    std::optional<Path> datagram_path() const override;
    unsigned silences() const override { return sender_.link() ? 0 : datagrams_.silences(); }
    void ping(const Path& path) override;
    void invite() override { datagrams_.send_notice(set_.datagrams, ends(), Kind::kInvitation); }
    void add_link(const std::shared_ptr<QueuePair>& queue_pair, const LinkTerms& terms) override;
    bool sends_messages_on(const Link& link) const override { return sender_.link() == &link; }
    bool drain(const Link& link) override;
    std::optional<std::string> on_fenced_here(const Link& link) override;
    void repeat_questions() override;
    void answer_fence(const Link& link) override {
        notices_.queue(Kind::kFenced, bytes_of(Subject{link.id()}));
    }
    void remove_link(const Link& link) override;
    void announce_port(uint8_t index, const CardPort& port) override {
        notices_.queue(Kind::kPort, encode_port(port), index);
    }
    bool take_wish_for_rails() override {
        return transfers_ && std::exchange(transfers_->lacks_rails, false);
    }
    bool is_stranded() const override { return transfers_ && transfers_->stranded(); }
    bool stranded_transfer_fits(uint8_t local_device, uint8_t remote_device) const override {
        return transfers_->stranded()->can_go_between(local_device, remote_device);
    }
    void divert_stranded() override;
    bool say_goodbye() override;
    void on_goodbye(uint32_t received) override;
    void drop_dispensable() override { sender_.drop_dispensable(); }
    void drop_messages() override { sender_.drop_all(lost_); }
    bool is_pinned_by_transfers() const override;
    void close(bool heard_goodbye) override;
    bool restart(uint64_t secret) override;

    static status::Entries status();

private:
    uint32_t pieces_finished() const { return transfers_ ? transfers_->pieces_finished() : 0; }
    void post_datagrams();
    void judge_traffic();
    void on_way_changed();

    // Hot fields first.
    Receiver receiver_;
    Sender sender_;
    const bool is_self_;
    Gate gate_ = Gate::kOpen;
    bool watched_ = false;  // the progress thread will look again by itself
    bool lost_ = false;
    bool peer_is_closing_ = false;
    bool on_datagrams_ = false;
    bool too_large_for_datagrams_ = false;  // some fragment that is kept for replay
    bool waits_for_port_ = false;
    bool owes_wake_ = false;
    bool background_transfers_ = false;
    bool asked_for_link_ = false;  // since the progress thread last looked
    uint32_t traffic_when_judged_ = 0;
    const uint32_t handle_;
    Peer& peer_;
    ChannelSet& set_;
    Notices notices_;
    DatagramStream datagrams_;
    Links links_;
    Contact contact_;
    std::unique_ptr<TransferQueue> transfers_;
    RingAccount ring_account_;
    WorkItem work_;
    uint32_t evictions_ = 0;
};

}  // namespace openib
