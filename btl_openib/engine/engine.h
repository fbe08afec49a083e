// The transport: reliable ordered messages, puts, gets and atomics between the processes of any
// number of jobs. Every function may be called from any thread, and from within a delivery or a
// completion.
#pragma once

#include "btl_openib/engine/detours.h"
#include "btl_openib/engine/peer_summary.h"
#include "btl_openib/engine/port_monitor.h"
#include "btl_openib/engine/presence.h"
#include "btl_openib/engine/worker.h"
#include "btl_openib/verbs/loopback.h"

namespace openib {

class Service;

class Engine {
public:
    enum class Sent : uint8_t {
        kDone,      // the engine has it, and will get it there without another call
        kHeldBack,  // likewise, but the sender is far ahead and should wait for `local_completion`
        kLost,      // the peer is lost; the message was dropped
    };

    // Publishes the card. `fabric` must have a port. Throws Error or std::system_error.
    Engine(const Config& config, Fabric fabric, Host host);
    Engine(const Engine&) = delete;
    Engine& operator=(const Engine&) = delete;
    ~Engine();

    // Gives what has been sent Config::close_timeout to arrive, or as long as at any other time if
    // the peer may be waiting for it. Meanwhile background completions and handlers still run; the
    // others never do. Afterwards the engine touches no transfer, and may only be told to
    // deregister memory.
    void close();

    // Looks the process up; nothing is connected until there is traffic. May block in the
    // directory. Throws Error, with the reason and the remedy, if no path can exist.
    Peer& reach(ProcessName process);
    // Keeps the sender of a message that is being delivered, as reach() does. Never blocks.
    void retain(Peer& peer);
    // Once for each reach() or retain(), when the caller will not use the peer again.
    void release(Peer& peer);

    // Until part_from() has been called as often for their job, its death is a loss of these
    // processes. They must be of one other job, and must not finalize before this returns. Blocks.
    void depend_on(std::span<const ProcessName> members);
    void part_from(uint32_t job);

    // Handlers of background tags run one call at a time, from progress() or on the progress
    // thread. Replacing one waits for a call that is under way, so a handler must not do it.
    void set_handler(uint8_t first_tag, uint8_t last_tag, Handler handler);
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes) const {
        process_.handlers.dispatch(peer, tag, bytes);
    }

    // Sends a message of at most kRingPayload bytes, if that can be done at the least cost.
    // Otherwise it does nothing, and allocate() and send() will do. `fill(std::byte*)` writes the
    // message, under the data lock.
    template <class Fill>
    [[gnu::always_inline]] bool try_send(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        worker_.lock.lock();
        if (peer.sender.ring_is_open(size)) [[likely]] {
            if (!peer.sender.send_in_ring(tag, size, worker_.counters, fill)) [[unlikely]]
                worker_.pump(peer);
            worker_.lock.unlock();
            return true;
        }
        std::byte* place = reserve(peer, size);
        if (!place) return false;
        fill(place);
        commit(peer, tag, size);
        return true;
    }

    // Only the cheapest case of that: the lock is free, and the ring has a slot for it. It is for a
    // caller that has little else to do, and need then keep nothing across a call.
    template <class Fill>
    [[gnu::always_inline]] bool try_ring(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        if (!worker_.lock.lock_if_free()) [[unlikely]]
            return false;
        if (!peer.sender.ring_is_open(size)) [[unlikely]] {
            worker_.lock.unlock();
            return false;
        }
        if (!peer.sender.send_in_ring(tag, size, worker_.counters, fill)) [[unlikely]]
            worker_.pump(peer);
        worker_.lock.unlock();
        return true;
    }

    // Likewise for a message of any size that the ring takes.
    template <class Fill>
    [[gnu::always_inline]] bool try_span(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        worker_.lock.lock();
        const bool open = peer.sender.ring_is_open_for_span(size);
        if (open && !peer.sender.send_span(tag, size, worker_.counters, fill)) [[unlikely]]
            worker_.pump(peer);
        worker_.lock.unlock();
        return open;
    }

    // A buffer whose payload_of() holds `size` bytes, up to kMaxMessageSize, aligned to 16.
    Buffer* allocate(Peer& peer, size_t size);
    // The same, but null if the message would be held back or lost.
    Buffer* allocate_if_clear(Peer& peer, size_t size);
    void discard(Buffer* buffer);
    // Takes the buffer. Messages to one peer arrive in the order of the calls that sent them,
    // except that background messages can overtake foreground ones, and are never held back.
    // `local_completion` runs only after kHeldBack; without one, the result is never kHeldBack.
    Sent send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size, Completion* local_completion);
    // Holds the sender back after all, until its latest foreground message has left. False if that
    // has left already.
    bool hold_back_if_waiting(Peer& peer, Completion& local_completion);
    // Larger messages are cut up and put together again, which costs two more copies.
    size_t largest_whole_message() const { return worker_.pools.largest_payload(); }

    // Has the peer read what we have sent even if it is outside MPI, at the price of an interrupt.
    void wake(Peer& peer);
    // The same for what we have sent even if that has yet to leave, and without fail on any number
    // of rails.
    void wake_behind_messages(Peer& peer);
    // Leaves that to the progress thread's next round, which serves all calls until then.
    void wake_behind_messages_soon(Peer& peer);
    // Whether a message to the peer can still be answered.
    Presence presence_of(Peer& peer);
    // False if a transfer would have to take a link from another peer. Messages are cheaper then.
    bool prefers_rdma(Peer& peer);
    bool reads_large_messages(Peer& peer);

    // Null if it cannot be registered. The peer needs Region::remote to reach it.
    Region* register_memory(const void* address, size_t size, Rights rights,
                            DeviceSet devices = kAllDevices, Need need = Need::kAlways) {
        return process_.cache.acquire(address, size, rights, devices, need);
    }
    // Those that memory needs if it serves only transfers with this peer that start soon.
    DeviceSet adapters_for(const Peer& peer);
    void deregister_memory(Region* region) { process_.cache.release(region); }

    // Memory that MPI has allocated for the program stays registered until it is disowned.
    void own_memory(const void* address, size_t size) { process_.cache.own(address, size); }
    void disown_memory(const void* address) { process_.cache.disown(address); }

    // For memory that the cache must not hold, because nothing reports its release.
    Registrar& registrar() { return process_.registrar; }

    // How one of an adapter's active ports reaches itself. Not for iWARP.
    struct Loop {
        Device* device;
        LoopbackRoute route;
    };
    std::optional<Loop> loop_through(uint8_t device);

    // Always ends with transfer.run, from progress(). Transfers are not ordered among themselves.
    void start(Peer& peer, Transfer& transfer);

    // For long work that is done in parts. A call of progress() runs one such, after its messages.
    void run_later(Completion& completion);

    // After starting a `background` transfer: it ends within milliseconds of its last byte,
    // wherever the application is.
    void finish_in_background(Peer& peer);

    // The progress thread calls `stand_in` when it wakes and foreground messages are waiting, and
    // again soon if that gives true. Replacing it waits for a call that is under way.
    void set_stand_in(std::function<bool()> stand_in);
    void wake_stand_in() const { worker_.work.bell().ring(); }
    // Offers each waiting foreground message in turn. Those for which `take` gives false stay, in
    // their order. No call of progress() may overlap this one. True if it stopped before the last.
    bool offer_waiting(const std::function<bool(Peer&, uint8_t tag, ByteView)>& take);

    // Gives messages to their handlers and runs completions. Returns how many events there were;
    // there may be more. Calls that overlap, by nesting or on several threads, deliver foreground
    // messages in no order.
    int progress() {
        return progress(
            [this](Peer& peer, uint8_t tag, ByteView bytes) { dispatch(peer, tag, bytes); });
    }

    // The same with the caller's own handler inlined: deliver(Peer&, uint8_t tag, ByteView) gets
    // all foreground messages, and passes those of other layers to dispatch().
    template <class Deliver>
    [[gnu::always_inline]] int progress(Deliver deliver) {
        const auto take = [this](SmallMessage & copy) __attribute__((always_inline)) {
            for (Peer* const* peer = worker_.polled.data(); *peer; ++peer) {
                if (Peer* writer = *peer; take_from_ring(*writer, copy)) [[likely]]
                    return writer;
            }
            return worker_.inbound.take_small_message(copy);
        };
        worker_.lock.lock();
        const bool polls = !worker_.mailbox.wants_attention;
        if (polls && deliver_small_message(take, deliver)) [[likely]]
            return 1;
        return progress_slowly(
            {&deliver, [](void* context, Peer& peer, uint8_t tag,
                          ByteView bytes) { (*static_cast<Deliver*>(context))(peer, tag, bytes); }},
            polls);
    }

    // The cheapest part of progress(), for a caller that expects a small message from this peer.
    // It delivers one at most, which can be another peer's if this one has no ring. If `deliver`
    // has a take_in_place(), that gets a ring's message first, under the data lock and uncopied.
    template <class Deliver>
    [[gnu::always_inline]] bool poll_peer(Peer& peer, Deliver&& deliver) {
        const auto take = [&](SmallMessage & copy) __attribute__((always_inline)) {
            if (take_from_ring(peer, copy)) [[likely]]
                return &peer;
            return peer.receiver.has_ring() ? nullptr : worker_.inbound.take_small_message(copy);
        };
        worker_.lock.lock();
        if constexpr (requires { deliver.take_in_place(peer, 0, {}); }) {
            if (offer_in_place(peer, deliver)) [[likely]] {
                worker_.lock.unlock();
                return true;
            }
        }
        if (!worker_.mailbox.wants_attention && deliver_small_message(take, deliver)) [[likely]]
            return true;
        worker_.lock.unlock();
        return false;
    }

    // The cheapest case of that: the next message is short, lies in the peer's ring, and brings
    // the engine no work. `wanted(size)` judges the copy under the data lock, and must refuse
    // background tags.
    template <class Wanted>
    [[gnu::always_inline]] bool take_short(Peer& peer, ShortMessage& copy, Wanted&& wanted) {
        if (!worker_.lock.lock_if_free()) [[unlikely]]
            return false;
        Receiver& receiver = peer.receiver;
        const size_t length = receiver.length_in_ring();
        if (!is_short(length) || worker_.mailbox.wants_attention || peer.sender.eager_for_acks() ||
            receiver.checkpoint_is_next() || !receiver.copy_if_landed(copy, length) ||
            !wanted(length - sizeof(SlotHeader))) [[unlikely]] {
            worker_.lock.unlock();
            return false;
        }
        receiver.free_slot();
        peer.sender.hear(copy.header.ack);
        worker_.lock.unlock();
        return true;
    }

    // For tools that test a fabric. With a port, a transfer that is large enough to stripe takes
    // only the rail there, if its peer has one.
    void confine_transfers(std::optional<uint8_t> local_port);
    // False too if the peer is lost.
    bool has_acknowledged_all(const Peer& peer);

    // As it was published.
    const Card& card() const { return process_.card; }
    Counters counters();
    // For what the layers above count. From any thread.
    void count(uint64_t Counters::*counter, int64_t amount) {
        add_atomically(worker_.counters.*counter, amount);
    }
    // Every other process that it knows, in no order.
    std::vector<PeerSummary> peer_summaries();

private:
    friend struct EngineTables;

    struct Deliverer {
        void* context;
        void (*call)(void*, Peer&, uint8_t, ByteView);
    };

    [[gnu::always_inline]] bool take_from_ring(Peer& peer, SmallMessage& copy) {
        if (!peer.receiver.take_from_ring(copy)) return false;
        peer.sender.hear(copy.header.ack);
        // A background message must reach the mailbox before any fragment that came early.
        if (copy.header.tag >= kFirstBackgroundTag || peer.receiver.at_checkpoint() ||
            peer.sender.eager_for_acks()) [[unlikely]]
            after_ring_message(peer, copy);
        return true;
    }

    template <class Taker>
    [[gnu::always_inline]] bool offer_in_place(Peer& peer, Taker& taker) {
        const size_t length = peer.receiver.length_in_ring();
        if (length == 0 || worker_.mailbox.wants_attention) return false;
        const Slot* slot = peer.receiver.landed_in_ring(length);
        if (!slot || !taker.take_in_place(peer, slot->header.tag,
                                          {slot->payload, length - sizeof(SlotHeader)}))
            [[unlikely]]
            return false;
        peer.sender.hear(slot->header.ack);
        peer.receiver.free_slots(length);
        if (peer.receiver.at_checkpoint() || peer.sender.eager_for_acks()) [[unlikely]]
            attend_to_ring(peer);
        return true;
    }

    // Unlocks only if `take` gives a sender.
    template <class Take, class Deliver>
    [[gnu::always_inline]] bool deliver_small_message(const Take& take, Deliver& deliver) {
        SmallMessage copy;
        Peer* from = take(copy);
        if (!from) return false;
        worker_.lock.unlock();
        if (copy.header.tag < kFirstBackgroundTag) [[likely]]
            deliver(*from, static_cast<uint8_t>(copy.header.tag),
                    ByteView(copy.payload, copy.size()));
        return true;
    }

    void check_reachable(Peer& peer);
    void after_ring_message(Peer& peer, const SmallMessage& message);
    void attend_to_ring(Peer& peer);
    // Called with the lock. The first unlocks if it gives null, and the second always.
    std::byte* reserve(Peer& peer, size_t size);
    void commit(Peer& peer, uint8_t tag, size_t size);
    Sent send_unless_lost(Peer& peer, Buffer* buffer);
    // Called with the lock, and returns without.
    int progress_slowly(Deliverer deliver, bool has_polled);
    bool run_one_event(Deliverer deliver);

    Process process_;
    Worker worker_;
    PortMonitor port_monitor_{worker_};
    Detours detours_{*this, worker_};
    std::unique_ptr<Service> service_;
    // Under the data lock. In the mailbox, these would keep progress() from the rings.
    Queue<Completion> later_;
};

}  // namespace openib
