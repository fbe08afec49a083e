// A data path: its queues and its channels under one lock, and the calls that layers make on it.
// api/engine.h says what those do. It decides nothing about a peer's life, and reads no clock: it
// reports events, and obeys commands.
#pragma once

#include <functional>

#include "btl_openib/base/peer_summary.h"
#include "btl_openib/path/inbound.h"
#include "btl_openib/path/layers.h"

namespace openib {

class Worker final : public WorkerControl {
public:
    enum class Sent : uint8_t {
        kDone,      // the engine has it, and will get it there without another call
        kHeldBack,  // likewise, but the sender is far ahead and should wait for `local_completion`
        kLost,      // the peer is lost; the message was dropped
    };

    // `self` and `secret` are what its datagrams are known by. `on_events` runs under the lock, on
    // an application's thread, when there are events to take.
    Worker(Process& process, ProcessName self, uint64_t secret, Counters& counters,
           std::function<void()> on_events);
    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;
    ~Worker() = default;

    // The calls of this first group take the lock themselves.

    void add_layer(const Layer& layer);
    void remove_layer(uint8_t first_tag);
    const Layers& layers() const { return layers_; }

    template <class Fill>
    [[gnu::always_inline]] bool try_send(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        Channel& channel = ChannelTable::of(peer);
        lock().lock();
        if (send_by_open_way(channel, tag, size, fill)) [[likely]]
            return true;
        std::byte* place = reserve(channel, size);
        if (!place) return false;
        fill(place);
        commit(channel, tag, size);
        return true;
    }

    template <class Fill>
    [[gnu::always_inline]] bool try_open_way(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        Channel& channel = ChannelTable::of(peer);
        if (!lock().lock_if_free()) [[unlikely]]
            return false;
        if (send_by_open_way(channel, tag, size, fill)) [[likely]]
            return true;
        lock().unlock();
        return false;
    }

    template <class Fill>
    [[gnu::always_inline]] bool try_span(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        Channel& channel = ChannelTable::of(peer);
        lock().lock();
        const bool open = channel.sender().ring_is_open_for_span(size);
        if (open && !channel.sender().send_span(tag, size, domain_.counters, fill)) [[unlikely]]
            channel.pump();
        lock().unlock();
        return open;
    }

    Buffer* allocate(Peer& peer, size_t size);
    Buffer* allocate_if_clear(Peer& peer, size_t size);
    void discard(Buffer* buffer);
    Sent send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size, Completion* local_completion);
    bool hold_back_if_waiting(Peer& peer, Completion& local_completion);
    size_t largest_whole_message() const { return set_.resources.pools.largest_payload(); }
    void wake(Peer& peer);
    void wake_behind_messages(Peer& peer);
    void wake_behind_messages_soon(Peer& peer);
    void start(Peer& peer, Transfer& transfer);
    void run_later(Completion& completion);
    void finish_in_background(Peer& peer);
    void confine_transfers(std::optional<uint8_t> local_port);
    bool has_acknowledged_all(Peer& peer);
    std::vector<PeerSummary> summaries();
    bool offer_waiting(const std::function<bool(Peer&, uint8_t tag, ByteView)>& take);

    [[gnu::always_inline]] bool start_short(Peer& peer, ShortTransfers& shorts, Transfer::Op op,
                                            void* local, uint32_t size, uint64_t remote_address) {
        Channel& channel = ChannelTable::of(peer);
        const std::lock_guard hold(lock());
        if (!channel.open() || !channel.transfers() ||
            !channel.transfers()->start_short(shorts, op, local, size, remote_address)) [[unlikely]]
            return false;
        channel.watch();
        return true;
    }

    [[gnu::always_inline]] bool finish_short(Peer& peer, const ShortTransfers& shorts,
                                             uint64_t mark) {
        const Channel& channel = ChannelTable::of(peer);
        const std::lock_guard hold(lock());
        const bool direct =
            mark != 0 && channel.only_transfers_wait() && !inbound_.has_completions();
        if (channel.transfers() && channel.transfers()->finish_short(shorts, mark, direct))
            [[likely]]
            return true;
        while (shorts.finished() < mark) {
            if (!inbound_.handle_if_send()) return false;
        }
        return true;
    }

    template <class Deliver>
    [[gnu::always_inline]] int progress(Deliver& deliver) {
        const auto take = [this](SmallMessage & copy) __attribute__((always_inline)) {
            for (Channel* const* channel = rings_.polled(); *channel; ++channel) {
                if (Channel* writer = *channel; take_from_ring(*writer, copy)) [[likely]]
                    return writer;
            }
            attended_ = true;
            return inbound_.take_small_message(copy);
        };
        lock().lock();
        const bool polls = !mailbox().wants_attention;
        if (polls && deliver_small_message(take, deliver)) [[likely]]
            return 1;
        return progress_slowly(
            {&deliver, [](void* context, Peer& peer, uint8_t tag,
                          ByteView bytes) { (*static_cast<Deliver*>(context))(peer, tag, bytes); }},
            polls);
    }

    template <class Deliver>
    [[gnu::always_inline]] bool poll_peer(Peer& peer, Deliver& deliver) {
        Channel& channel = ChannelTable::of(peer);
        const auto take = [&](SmallMessage & copy) __attribute__((always_inline))->Channel* {
            if (take_from_ring(channel, copy)) [[likely]]
                return &channel;
            if (channel.receiver().has_ring()) return nullptr;
            attended_ = true;
            return inbound_.take_small_message(copy);
        };
        lock().lock();
        if constexpr (requires { deliver.take_in_place(peer, 0, {}); }) {
            if (offer_in_place(peer, deliver)) [[likely]] {
                lock().unlock();
                return true;
            }
        }
        if (!mailbox().wants_attention && deliver_small_message(take, deliver)) [[likely]]
            return true;
        lock().unlock();
        return false;
    }

    static bool has_ring_here(Peer& peer) {
        return ChannelTable::of(peer).receiver().seems_to_have_ring();
    }

    template <class Taker>
    [[gnu::always_inline]] bool poll_adapters(Taker& taker) {
        const auto take = [&](Channel & from, uint8_t tag, ByteView bytes)
            __attribute__((always_inline)) {
            return taker.take_in_place(from.peer(), tag, bytes);
        };
        lock().lock();
        attended_ = true;
        const bool taken = !mailbox().wants_attention && inbound_.offer_small_message(take);
        lock().unlock();
        return taken;
    }

    template <class Wanted>
    [[gnu::always_inline]] bool take_short(Peer& peer, ShortMessage& copy, Wanted&& wanted) {
        if (!lock().lock_if_free()) [[unlikely]]
            return false;
        Sender& sender = ChannelTable::of(peer).sender();
        Receiver& receiver = ChannelTable::of(peer).receiver();
        const size_t length = receiver.length_in_ring();
        if (!is_short(length) || mailbox().wants_attention || sender.eager_for_acks() ||
            receiver.checkpoint_is_next() || !receiver.copy_if_landed(copy, length) ||
            !wanted(length - sizeof(SlotHeader))) [[unlikely]] {
            lock().unlock();
            return false;
        }
        receiver.free_slot(length);
        sender.hear(copy.header.ack);
        lock().unlock();
        return true;
    }

    // The rest is called under the lock, for the engine and its threads. Some release it meanwhile.

    DataLock& lock() { return domain_.lock; }
    Peer& peer(ProcessName name) { return channels_.named(name).peer(); }
    // It is open, and has a link that works.
    static bool is_linked(Peer& peer) {
        return ChannelTable::of(peer).open() && ChannelTable::of(peer).connected();
    }
    // For a peer on datagrams that is about to get or send a large message.
    void earn_link(Peer& peer);
    bool has_waiting_messages() { return mailbox().has_messages(); }

    // One round of the progress thread's. Gives whether the application has polled since the last.
    bool tend();
    // Nothing waits for a slot of a datagram port, or for a pool to grow.
    bool is_flushed() const { return set_.waiting_for_port.empty() && set_.datagrams.flushed(); }
    bool pools_ran_short() const { return set_.resources.pools.ran_short; }

    bool has_background_work();
    // Runs the background messages and completions, and offers waiting messages to the layers that
    // want them. True if that should be repeated soon.
    bool run_background_work();

    void start_closing();
    // No more addresses are resolved.
    void stop_datagrams() { set_.datagrams.shut_down(); }
    // Without the lock, once no other thread is left. Gives whether a loss has gone untold that
    // leaves its peer waiting for a message.
    bool destroy_links();

    Domain& domain() override { return domain_; }
    const Adapters& adapters() const override { return adapters_; }
    std::vector<Event> take_events() override { return set_.take_events(); }
    void absorb() override { inbound_.absorb(); }
    ChannelControl& channel(ProcessName peer, bool& was_forgotten) override;
    ChannelControl* find_channel(ProcessName peer) override { return channels_.find(peer); }
    void clear_link_state(ProcessName peer, bool at_rest) override;
    Leftovers leftovers(ProcessName peer) override;
    void forget(ProcessName peer) override { channels_.forget(channels_.named(peer)); }
    void lose(ProcessName peer, bool awaited) override;
    std::vector<RingHolder> ring_holders() const override { return rings_.holders(); }
    void recall_ring(ProcessName peer) override { rings_.recall(channels_.named(peer)); }
    bool is_recalling_ring(ProcessName peer) const override { return rings_.is_recalling(peer); }
    void repeat_ring_notice(ProcessName peer) override {
        rings_.repeat_offer(channels_.named(peer));
    }
    void send_handshake(const Path& path, ByteView bytes) override;
    size_t transfer_bytes_in_flight(uint8_t local_port) const override {
        return set_.resources.rails.bytes_in_flight[local_port];
    }
    void open_port(Port& fresh) override;
    DatagramPort* datagram_port(uint8_t index) override { return set_.datagrams.at(index); }
    void on_own_card_changed() override;
    void retire_adapter(Adapter& adapter, const std::string& cause) override {
        inbound_.retire_adapter(adapter, cause);
    }

    static status::Entries status();

private:
    struct Deliverer {
        void* context;
        void (*call)(void*, Peer&, uint8_t, ByteView);
    };

    struct LossNotice : Completion {
        Worker* worker;
        Peer* peer;
        bool awaited;  // until it has run
    };

    Mailbox& mailbox() { return set_.resources.mailbox; }

    // Unlocks only if it gives true.
    template <class Fill>
    [[gnu::always_inline]] bool send_by_open_way(Channel& channel, uint8_t tag, size_t size,
                                                 Fill& fill) {
        Sender& sender = channel.sender();
        if (sender.ring_is_open(size)) [[likely]] {
            if (!sender.send_in_ring(tag, size, domain_.counters, fill)) [[unlikely]]
                channel.pump();
        } else if (std::byte* place = sender.short_place(size)) {
            fill(place);
            sender.link() ? channel.send_short(tag, size) : channel.send_short_datagram(tag, size);
        } else {
            return false;
        }
        lock().unlock();
        return true;
    }

    [[gnu::always_inline]] bool take_from_ring(Channel& channel, SmallMessage& copy) {
        if (!channel.receiver().take_from_ring(copy)) return false;
        channel.sender().hear(copy.header.ack);
        // A background message must reach the mailbox before any fragment that came early.
        if (copy.header.tag >= kFirstBackgroundTag || channel.receiver().at_checkpoint() ||
            channel.sender().eager_for_acks()) [[unlikely]]
            after_ring_message(channel, copy);
        return true;
    }

    template <class Taker>
    [[gnu::always_inline]] bool offer_in_place(Peer& peer, Taker& taker) {
        Channel& channel = ChannelTable::of(peer);
        Receiver& receiver = channel.receiver();
        const size_t length = receiver.length_in_ring();
        if (length == 0 || mailbox().wants_attention) return false;
        const Slot* slot = receiver.landed_in_ring(length);
        if (!slot || !taker.take_in_place(peer, slot->header.tag,
                                          {slot->payload, length - sizeof(SlotHeader)}))
            [[unlikely]]
            return false;
        channel.sender().hear(slot->header.ack);
        receiver.free_slots(length);
        if (receiver.at_checkpoint() || channel.sender().eager_for_acks()) [[unlikely]]
            attend_to_ring(channel);
        return true;
    }

    // Unlocks only if `take` gives a sender.
    template <class Take, class Deliver>
    [[gnu::always_inline]] bool deliver_small_message(const Take& take, Deliver& deliver) {
        SmallMessage copy;
        const Channel* from = take(copy);
        if (!from) return false;
        Peer& peer = from->peer();
        lock().unlock();
        if (copy.header.tag < kFirstBackgroundTag) [[likely]]
            deliver(peer, static_cast<uint8_t>(copy.header.tag),
                    ByteView(copy.payload, copy.size()));
        return true;
    }

    void after_ring_message(Channel& channel, const SmallMessage& message);
    void attend_to_ring(Channel& channel);
    // Called with the lock. The first unlocks if it gives null, and the second always.
    std::byte* reserve(Channel& channel, size_t size);
    void commit(Channel& channel, uint8_t tag, size_t size);
    Sent send_unless_lost(Channel& channel, Buffer* buffer);
    // Called with the lock, and returns without.
    int progress_slowly(Deliverer deliver, bool has_polled);
    bool run_one_event(Deliverer deliver);
    int run_background();
    void pass_on_events() {
        if (set_.has_events()) [[unlikely]]
            on_events_();
    }
    void resume_if_drained();
    // Grows the send pools or, if they cannot grow, asks for the acknowledgements that free their
    // buffers.
    void relieve_pools();
    void await_layers_calls();

    // Hot fields first. Links go before the rings, pools and adapters that their queue pairs reach.
    Domain domain_;
    bool attended_ = false;  // the application has polled since the progress thread last looked
    uint32_t deliveries_ =
        0;  // under way with the lock released, apart from those of small messages
    bool offers_waiting_ = false;
    Adapters adapters_;
    ChannelSet set_;
    Rings rings_{set_, channels_};
    ChannelTable channels_{set_};
    Inbound inbound_{set_, channels_, rings_};
    Layers layers_;
    const std::function<void()> on_events_;
    Queue<Completion> later_;  // in the mailbox, these would keep progress() from the rings
    std::deque<LossNotice> losses_;
};

}  // namespace openib
