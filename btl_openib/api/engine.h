// The transport, as the layers see it: reliable ordered messages, puts, gets and atomics between
// the processes of any number of jobs. Every function may be called from any thread, and from
// within a delivery or a completion.
#pragma once

#include "btl_openib/api/presence.h"
#include "btl_openib/path/detours.h"
#include "btl_openib/verbs/loopback.h"

namespace openib {

class PeerManager;
class ProgressThread;

class Engine {
public:
    using Sent = Worker::Sent;

    // Publishes the card. `fabric` must have a port. Throws Error or std::system_error.
    Engine(const Config& config, Fabric fabric, Host host);
    Engine(const Engine&) = delete;
    Engine& operator=(const Engine&) = delete;
    ~Engine();
    // Gives what has been sent Config::close_timeout to arrive, or as long as at any other time if
    // the peer may be waiting for it. Meanwhile background completions and deliveries still run;
    // the others never do. Afterwards the engine touches no transfer, and may only be told to
    // deregister memory.
    void close();

    // Peers.

    // Looks the process up; nothing is connected until there is traffic. May block in the
    // directory. Throws Error, with the reason and the remedy, if no path can exist.
    Peer& reach(ProcessName process);
    // Keeps the sender of a message that is being delivered, as reach() does. Never blocks.
    void retain(Peer& peer);
    // Once for each reach() or retain(), when the caller will not use the peer again.
    void release(Peer& peer);
    // While pinned, its handle and its index stay valid, though it counts as released.
    void pin(Peer& peer, bool pinned);
    // Until part_from() has been called as often for their job, its death is a loss of these
    // processes. They must be of one other job, and must not finalize before this returns. Blocks.
    void depend_on(std::span<const ProcessName> members);
    void part_from(uint32_t job);
    // Whether a message to the peer can still be answered.
    Presence presence_of(Peer& peer);

    // Layers. Adding or removing one waits for any background call, so a background call must do
    // neither.

    void add_layer(const Layer& layer) { worker_.add_layer(layer); }
    void remove_layer(uint8_t first_tag) { worker_.remove_layer(first_tag); }
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes) const {
        worker_.layers().dispatch(peer, tag, bytes);
    }
    // Has the background thread ask the layers again whether they want waiting messages.
    void wake_background() { worker_.domain().work.bell().ring(); }
    // Offers each waiting foreground message in turn. Those for which `take` gives false stay, in
    // their order. No call of progress() may overlap this one. True if it stopped before the last.
    bool offer_waiting(const std::function<bool(Peer&, uint8_t tag, ByteView)>& take) {
        return worker_.offer_waiting(take);
    }

    // Sending. Messages to one peer arrive in the order of the calls that sent them, except that
    // background messages can overtake foreground ones, and are never held back.

    // Sends a message of at most kRingPayload bytes, if it can be posted at once. Otherwise it does
    // nothing, and allocate() and send() will do. `fill(std::byte*)` writes the message, under the
    // data lock.
    template <class Fill>
    [[gnu::always_inline]] bool try_send(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        return worker_.try_send(peer, tag, size, fill);
    }
    // As try_send(), but only if the lock is free, and the peer's ring or its short slots have
    // room. It is the cheapest.
    template <class Fill>
    [[gnu::always_inline]] bool try_open_way(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        return worker_.try_open_way(peer, tag, size, fill);
    }
    // As try_send(), but only through the ring. It suits a message that takes several slots.
    template <class Fill>
    [[gnu::always_inline]] bool try_span(Peer& peer, uint8_t tag, size_t size, Fill&& fill) {
        return worker_.try_span(peer, tag, size, fill);
    }
    // A buffer whose payload_of() holds `size` bytes, up to kMaxMessageSize, aligned to 16.
    Buffer* allocate(Peer& peer, size_t size) { return worker_.allocate(peer, size); }
    // The same, but null if the message would be held back or lost.
    Buffer* allocate_if_clear(Peer& peer, size_t size) {
        return worker_.allocate_if_clear(peer, size);
    }
    void discard(Buffer* buffer) { worker_.discard(buffer); }
    // Takes the buffer. `local_completion` runs only after kHeldBack; without one, the result is
    // never kHeldBack.
    Sent send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size, Completion* local_completion) {
        return worker_.send(peer, buffer, tag, size, local_completion);
    }
    // Holds the sender back after all, until its latest foreground message has left. False if that
    // has left already.
    bool hold_back_if_waiting(Peer& peer, Completion& local_completion) {
        return worker_.hold_back_if_waiting(peer, local_completion);
    }
    // Larger messages are cut up and put together again, which costs two more copies.
    size_t largest_whole_message() const { return worker_.largest_whole_message(); }
    // Has the peer read what we have sent even if it is outside MPI, at the price of an interrupt.
    void wake(Peer& peer) { worker_.wake(peer); }
    // The same for what we have sent even if that has yet to leave, and without fail on any number
    // of rails.
    void wake_behind_messages(Peer& peer) { worker_.wake_behind_messages(peer); }
    // Leaves that to the progress thread's next round, which serves all calls until then.
    void wake_behind_messages_soon(Peer& peer) { worker_.wake_behind_messages_soon(peer); }

    // Puts, gets and atomics.

    // False if a transfer would have to take a link from another peer. Messages are cheaper then.
    bool prefers_rdma(Peer& peer);
    // The same question for a large message, which earns a peer on datagrams a link for later.
    bool reads_large_messages(Peer& peer);
    // Always ends with transfer.run, from progress(). Transfers are not ordered among themselves.
    void start(Peer& peer, Transfer& transfer) { worker_.start(peer, transfer); }
    // A put or get of 1 to ShortTransfers::kLargest bytes of host memory, with no completion. A
    // put's bytes are copied. False if it cannot be posted now; start() then will do.
    [[gnu::always_inline]] bool start_short(Peer& peer, ShortTransfers& shorts, Transfer::Op op,
                                            void* local, uint32_t size, uint64_t remote_address) {
        return worker_.start_short(peer, shorts, op, local, size, remote_address);
    }
    // Posts the read that proves them, and polls briefly unless `mark` is 0. True if those up to
    // `mark` have finished. It delivers nothing, so a caller that waits must call progress() too.
    [[gnu::always_inline]] bool finish_short(Peer& peer, const ShortTransfers& shorts,
                                             uint64_t mark) {
        return worker_.finish_short(peer, shorts, mark);
    }
    // After starting a `background` transfer: it ends within milliseconds of its last byte,
    // wherever the application is.
    void finish_in_background(Peer& peer) { worker_.finish_in_background(peer); }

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

    // Progress.

    // For any layer: polls once, through the owner of progress if there is one.
    int poll() {
        const auto owner = worker_.layers().owner_of_progress();
        return owner ? owner() : progress();
    }
    bool has_owner_of_progress() const { return worker_.layers().owner_of_progress(); }
    // Gives messages to their layers and runs completions. Returns how many events there were;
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
        return worker_.progress(deliver);
    }
    // The cheapest part of progress(), for a caller that expects a small message from this peer.
    // It delivers one at most, which can be another peer's if this one has no ring. If `deliver`
    // has a take_in_place(), that gets a ring's message first, under the data lock and uncopied.
    template <class Deliver>
    [[gnu::always_inline]] bool poll_peer(Peer& peer, Deliver&& deliver) {
        return worker_.poll_peer(peer, deliver);
    }
    // In its place, for a peer that has no ring here: offers the adapters' next message, whoever
    // sent it, to take_in_place(). True if that has taken it.
    template <class Taker>
    [[gnu::always_inline]] bool poll_adapters(Taker& taker) {
        return worker_.poll_adapters(taker);
    }
    // A hint, as it can change at any moment.
    static bool has_ring_here(Peer& peer) { return Worker::has_ring_here(peer); }
    // The cheapest case of poll_peer(): the next message is short, lies in the peer's ring, and
    // brings the engine no work. `wanted(size)` judges the copy under the data lock, and must
    // refuse background tags.
    template <class Wanted>
    [[gnu::always_inline]] bool take_short(Peer& peer, ShortMessage& copy, Wanted&& wanted) {
        return worker_.take_short(peer, copy, wanted);
    }
    // For long work that is done in parts. A call of progress() runs one such, after its messages.
    void run_later(Completion& completion) { worker_.run_later(completion); }

    // For tools.

    // With a port, a transfer that is large enough to stripe takes only the rail there, if its peer
    // has one.
    void confine_transfers(std::optional<uint8_t> local_port) {
        worker_.confine_transfers(local_port);
    }
    // False too if the peer is lost.
    bool has_acknowledged_all(Peer& peer) { return worker_.has_acknowledged_all(peer); }
    // As it was published.
    const Card& card() const { return process_.card; }
    Counters counters();
    // For what the layers above count. From any thread.
    void count(uint64_t Counters::*counter, int64_t amount) {
        add_atomically(process_.host.counters.*counter, amount);
    }
    // Every other process that it knows, in no order.
    std::vector<PeerSummary> peer_summaries() { return worker_.summaries(); }

    // What openib_top shows of it.
    status::Entries status() const;

private:
    void check_reachable(const Peer& peer);
    void shut_down();

    Process process_;
    status::Rows<const Port*> shown_ports_;
    Worker worker_;
    Detours detours_{worker_};
    const std::unique_ptr<PeerManager> manager_;
    std::unique_ptr<ProgressThread> progress_thread_;
};

}  // namespace openib
