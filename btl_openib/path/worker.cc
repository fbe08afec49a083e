#include "btl_openib/path/worker.h"

#include <fmt/ranges.h>

#include <thread>

#include "btl_openib/fabric/backend_choice.h"

namespace openib {
namespace {

// Callbacks can keep adding events, and the caller has other things to poll.
constexpr int kMostEventsPerCall = 256;
// A message of this size is worth a link by itself.
constexpr size_t kLargeMessage = size_t{32} << 10;

}  // namespace

Worker::Worker(Process& process, ProcessName self, uint64_t secret, Counters& counters,
               std::function<void()> on_events)
    : domain_(process, counters, SendPools::buffer_size(process.budget.receive_payload)),
      set_(domain_, self, secret),
      on_events_(std::move(on_events)) {}

void Worker::open_port(Port& fresh) {
    const Process& process = domain_.process;
    const Config& config = process.config;
    Device& device = *fresh.device;
    fresh.queue_pairs_per_rail =
        config.queue_pairs_per_rail != 0
            ? config.queue_pairs_per_rail
            : queue_pairs_to_fill(fresh.card, process.local_size / process.fabric.ports.size());
    if (!adapters_[device.index]) {
        const auto [backend, failures] = choose_backend(fresh, config.queue_pair);
        if (!failures.empty())
            process.host.log.report(
                "backend",
                fmt::format("{} The {} one is used; set btl_openib_backend to {} to skip the test.",
                            fmt::join(failures, " "), name_of(backend), name_of(backend)));
        process.trace(fmt::format("{} uses the {} back end", device.name, name_of(backend)));
        auto adapter = std::make_unique<Adapter>(domain_, device, backend,
                                                 process.fabric.receives.shared, process.name.rank);
        const std::lock_guard hold(lock());
        inbound_.add(*adapter);
        adapters_[device.index] = std::move(adapter);
        domain_.work.wake();
    }
    set_.datagrams.open(fresh, *adapters_[device.index]);
}

void Worker::on_own_card_changed() {
    const Process& process = domain_.process;
    set_.resources.rails.most = process.most_rails();
    if (process.card.atomic_device)
        set_.resources.rails.atomic_adapter = adapters_[*process.card.atomic_device].get();
}

void Worker::await_layers_calls() {
    while (mailbox().in_background_call || offers_waiting_) lock().without(std::this_thread::yield);
}

void Worker::add_layer(const Layer& layer) {
    const std::lock_guard hold(lock());
    await_layers_calls();
    layers_.add(layer);
}

void Worker::remove_layer(uint8_t first_tag) {
    const std::lock_guard hold(lock());
    await_layers_calls();
    layers_.remove(first_tag);
}

std::byte* Worker::reserve(Channel& channel, size_t size) {
    const bool may_go = size <= kRingPayload && channel.open() && channel.watched();
    std::byte* place = may_go ? channel.sender().reserve(size) : nullptr;
    if (!place) lock().unlock();
    return place;
}

void Worker::commit(Channel& channel, uint8_t tag, size_t size) {
    if (!channel.sender().commit(tag, size)) [[unlikely]]
        channel.pump();
    lock().unlock();
}

Buffer* Worker::allocate(Peer& peer, size_t size) {
    const std::lock_guard hold(lock());
    return ChannelTable::of(peer).sender().allocate(size);
}

Buffer* Worker::allocate_if_clear(Peer& peer, size_t size) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    return channel.lost() || channel.sender().congested() ? nullptr
                                                          : channel.sender().allocate(size);
}

void Worker::discard(Buffer* buffer) {
    const std::lock_guard hold(lock());
    release(buffer);
}

Worker::Sent Worker::send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size,
                          Completion* local_completion) {
    buffer->tag = tag;
    buffer->size = size;
    buffer->local_completion = nullptr;
    Channel& channel = ChannelTable::of(peer);
    Sender& sender = channel.sender();
    const std::lock_guard hold(lock());
    if (set_.resources.pools.ran_short) [[unlikely]]
        relieve_pools();
    if (!channel.open() || peer.is_self) [[unlikely]]
        return send_unless_lost(channel, buffer);
    if (sender.ring_is_open(size)) {
        const auto fill = [&](std::byte* to) { std::memcpy(to, payload_of(*buffer), size); };
        if (!sender.send_in_ring(tag, size, domain_.counters, fill)) channel.pump();
        release(buffer);
        return Sent::kDone;
    }
    // A process that only sends never calls progress(), where acknowledgements are read.
    if (sender.far_ahead() || sender.blocked()) {
        inbound_.absorb();
        pass_on_events();
        if (!channel.open()) return send_unless_lost(channel, buffer);
    }
    channel.watch();
    const bool numbered = sender.post_at_once(buffer);
    if (numbered && !sender.blocked()) return Sent::kDone;
    if (!numbered) sender.enqueue(buffer);
    channel.pump();
    pass_on_events();
    if (sender.blocked() && channel.receiver().has_ring()) {
        channel.absorb_ring();
        channel.pump();
    }
    if (size >= kLargeMessage) earn_link(peer);
    if (!local_completion || is_background(tag) || !sender.congested()) return Sent::kDone;
    Buffer* latest = sender.latest_waiting();
    if (latest != buffer) return Sent::kDone;
    latest->local_completion = local_completion;
    return Sent::kHeldBack;
}

// To ourselves, or to a peer that has finalized and may start again.
Worker::Sent Worker::send_unless_lost(Channel& channel, Buffer* buffer) {
    const bool waits_for_restart =
        !set_.closing() && channel.sender().keeps_for_restart(buffer->tag);
    if (channel.lost() || (!channel.open() && !waits_for_restart)) {
        release(buffer);
        return channel.lost() ? Sent::kLost : Sent::kDone;
    }
    if (channel.peer().is_self) {
        buffer->data = payload_of(*buffer);
        buffer->sender = &channel.peer();
        mailbox().post(buffer);
    } else {
        channel.sender().enqueue(buffer);
        channel.list();
    }
    return Sent::kDone;
}

bool Worker::hold_back_if_waiting(Peer& peer, Completion& local_completion) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    Buffer* latest = channel.open() ? channel.sender().latest_waiting() : nullptr;
    if (!latest || latest->local_completion) return false;
    latest->local_completion = &local_completion;
    return true;
}

void Worker::earn_link(Peer& peer) {
    ChannelTable::of(peer).note_large_message();
    pass_on_events();
}

void Worker::wake(Peer& peer) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    if (!channel.open() || peer.is_self) return;
    channel.datagrams().wake_peer();
    if (!channel.takes_datagrams() || channel.sender().link()) channel.notices().solicit(false);
    channel.pump();
}

void Worker::wake_behind_messages(Peer& peer) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    if (!channel.open() || peer.is_self) return;
    channel.wake_behind_messages();
    channel.pump();
}

void Worker::wake_behind_messages_soon(Peer& peer) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    if (!channel.open() || peer.is_self) return;
    channel.owe_wake();
    channel.list();
}

void Worker::start(Peer& peer, Transfer& transfer) {
    const std::lock_guard hold(lock());
    Channel& channel = ChannelTable::of(peer);
    if (channel.open()) [[likely]] {
        channel.open_transfers().start(transfer) ? channel.watch() : channel.pump();
        return pass_on_events();
    }
    if (!set_.closing())
        channel.report(
            event::Broken{"A put, get or atomic was aimed at the peer after it had finalized"});
    pass_on_events();
    mailbox().post(transfer, true);
}

void Worker::run_later(Completion& completion) {
    const std::lock_guard hold(lock());
    later_.push(&completion);
}

void Worker::finish_in_background(Peer& peer) {
    const std::lock_guard hold(lock());
    ChannelTable::of(peer).finish_transfers_in_background();
    ChannelTable::of(peer).list();
}

void Worker::confine_transfers(std::optional<uint8_t> local_port) {
    const std::lock_guard hold(lock());
    set_.resources.rails.only_port = local_port;
}

bool Worker::has_acknowledged_all(Peer& peer) {
    const std::lock_guard hold(lock());
    return !ChannelTable::of(peer).lost() && !ChannelTable::of(peer).has_messages();
}

bool Worker::offer_waiting(const std::function<bool(Peer&, uint8_t, ByteView)>& take) {
    const std::lock_guard hold(lock());
    Queue<Buffer> left;
    ++deliveries_;
    for (int taken = 0; taken < kMostEventsPerCall && mailbox().has_messages();) {
        Buffer* message = mailbox().take_message();
        bool wanted = false;
        lock().without([&] {
            wanted = take(*message->sender, message->tag, {message->data, message->size});
        });
        wanted ? release(message) : left.push(message);
        taken += wanted;
    }
    --deliveries_;
    const bool stopped = mailbox().has_messages();
    mailbox().put_back(left);
    resume_if_drained();
    return stopped;
}

void Worker::resume_if_drained() {
    if (set_.pausing.empty() || !(mailbox().has_drained() || set_.closing())) return;
    for (Channel* channel : std::exchange(set_.pausing, {})) channel->resume();
}

void Worker::after_ring_message(Channel& channel, const SmallMessage& message) {
    const bool background = message.header.tag >= kFirstBackgroundTag;
    // Passing through the mailbox would cost a copy, and keep the next poll from the rings.
    const bool at_once = background && !mailbox().in_background_call &&
                         !mailbox().has_background() && !channel.receiver().at_checkpoint();
    const ByteView payload(message.payload, message.size());
    if (background && !at_once) mailbox().post_copy(channel.peer(), message.header.tag, payload);
    attend_to_ring(channel);
    if (at_once) {
        mailbox().in_background_call = true;
        lock().without([&] { layers_.dispatch(channel.peer(), message.header.tag, payload); });
        mailbox().in_background_call = false;
    }
    if (background && mailbox().has_background()) run_background();
}

void Worker::attend_to_ring(Channel& channel) {
    if (channel.receiver().at_checkpoint()) {
        if (!channel.receiver().catch_up(channel.inbox()))
            channel.reject(nullptr, "a malformed fragment");
        // One busy ring must starve neither the adapters nor the other rings.
        mailbox().wants_attention = true;
        rings_.rotate();
    }
    if (channel.receiver().owes_ack() || channel.sender().eager_for_acks()) channel.pump();
}

int Worker::progress_slowly(Deliverer deliver, bool has_polled) {
    attended_ = true;
    if (!has_polled && set_.in_use()) inbound_.poll();
    int events = 0;
    while (events < kMostEventsPerCall && run_one_event(deliver)) ++events;
    if (Completion* completion = later_.pop()) [[unlikely]] {
        lock().without([&] { completion->run(*completion); });
        ++events;
    }
    if (mailbox().has_background()) [[unlikely]]
        events += run_background();
    if (set_.resources.pools.ran_short) [[unlikely]]
        relieve_pools();
    pass_on_events();
    mailbox().wants_attention = !mailbox().empty();
    lock().unlock_and_give_way();
    return events;
}

bool Worker::run_one_event(Deliverer deliver) {
    const auto deliver_unlocked = [&](Peer& peer, uint8_t tag, ByteView bytes) {
        ++deliveries_;
        lock().without([&] { deliver.call(deliver.context, peer, tag, bytes); });
        --deliveries_;
    };
    if (Completion* completion = mailbox().take_completion()) {
        lock().without([&] { completion->run(*completion); });
    } else if (Buffer* message = mailbox().take_message()) {
        deliver_unlocked(*message->sender, message->tag, {message->data, message->size});
        release(message);
        resume_if_drained();
    } else if (!inbound_.has_completions()) {
        return false;
    } else if (const auto arrival = inbound_.handle_next(true)) {
        deliver_unlocked(arrival->channel->peer(), arrival->tag, arrival->bytes);
        Inbound::finish(*arrival);
    } else {
        pass_on_events();
    }
    return true;
}

// Does nothing while another background call is under way.
int Worker::run_background() {
    Mailbox& box = mailbox();
    if (std::exchange(box.in_background_call, true)) return 0;
    int events = 0;
    for (; box.has_background(); ++events) {
        Completion* completion = box.background_completions.pop();
        Buffer* message = completion ? nullptr : box.background_messages.pop();
        lock().without([&] {
            if (completion) return completion->run(*completion);
            layers_.dispatch(*message->sender, message->tag, {message->data, message->size});
            release(message);
        });
    }
    box.in_background_call = false;
    return events;
}

bool Worker::has_background_work() {
    const auto wants = [](const Layer& layer) {
        return layer.wants_waiting_messages && layer.wants_waiting_messages(layer.context);
    };
    return (mailbox().has_background() && !mailbox().in_background_call) ||
           (mailbox().has_messages() && std::ranges::any_of(layers_.all(), wants));
}

bool Worker::run_background_work() {
    bool again = false;
    offers_waiting_ = true;
    for (const Layer& layer : layers_.all()) {
        if (layer.take_waiting_messages && mailbox().has_messages())
            lock().without([&] { again = layer.take_waiting_messages(layer.context) || again; });
    }
    offers_waiting_ = false;
    run_background();
    return again;
}

void Worker::relieve_pools() {
    SendPools& pools = set_.resources.pools;
    pools.ran_short = false;
    bool grew = false;
    lock().without([&] {
        for (BufferPool& pool : pools.all()) grew = domain_.provisioner.grow(pool) || grew;
    });
    for (const auto& adapter : adapters_) {
        for (const Link* link : adapter ? adapter->links() : std::vector<Link*>()) {
            Channel& channel = link->channel();
            if (!grew && channel.sender().keeps_buffers() &&
                channel.sender().take_turn_to_solicit())
                channel.notices().solicit(set_.closing());
            if (channel.has_messages() || channel.has_transfers() || channel.has_notices())
                channel.pump();
        }
    }
}

bool Worker::tend() {
    const bool attended = std::exchange(attended_, false);
    inbound_.absorb();
    inbound_.serve_waiting();
    if (set_.resources.pools.ran_short) relieve_pools();
    return attended;
}

std::vector<PeerSummary> Worker::summaries() {
    const std::lock_guard hold(lock());
    std::vector<PeerSummary> all;
    channels_.for_each([&](Channel& channel) {
        if (channel.peer().is_self) return;
        const bool has_ring = channel.receiver().has_ring() || channel.sender().ring_seed() != 0;
        all.push_back({channel.name(),
                       peer_state(channel.connected(), has_ring, channel.on_datagrams()),
                       channel.evictions(), channel.datagrams().retransmissions()});
    });
    return all;
}

void Worker::start_closing() {
    set_.start_closing();
    resume_if_drained();
    channels_.for_each([](Channel& channel) {
        channel.sender().allow_soliciting();
        channel.list();
    });
}

bool Worker::destroy_links() {
    channels_.for_each([](Channel& channel) { channel.destroy_links(); });
    return std::ranges::any_of(losses_, &LossNotice::awaited);
}

ChannelControl& Worker::channel(ProcessName peer, bool& was_forgotten) {
    was_forgotten = channels_.was_forgotten(peer);
    return channels_.named(peer);
}

void Worker::clear_link_state(ProcessName peer, bool at_rest) {
    Channel& channel = channels_.named(peer);
    rings_.take_back(channel);
    channel.notices().clear();
    if (!at_rest) return;
    channel.ring_account() = {};
    if (set_.resources.short_slots_are_scarce()) channel.sender().give_up_short_slots();
}

// Its last delivery may still be running, outside the lock. The numbers of software atomics would
// be lost with it.
Worker::Leftovers Worker::leftovers(ProcessName peer) {
    Channel& channel = channels_.named(peer);
    if (channel.open() && channel.transfers() && channel.transfers()->software.has_been_used())
        return Leftovers::kForGood;
    const bool is_referred_to = channel.waits_in_a_line() || !set_.pausing.empty() ||
                                set_.has_events() || mailbox().may_refer_to(channel.peer()) ||
                                deliveries_ != 0 || mailbox().in_background_call ||
                                channel.receiver().has_fragments();
    return is_referred_to ? Leftovers::kForNow : Leftovers::kNone;
}

void Worker::lose(ProcessName peer, bool awaited) {
    Channel& channel = channels_.named(peer);
    channel.note_lost();
    LossNotice& notice = losses_.emplace_back(LossNotice{{}, this, &channel.peer(), awaited});
    notice.run = [](Completion& completion) {
        auto& loss = static_cast<LossNotice&>(completion);
        Worker& worker = *loss.worker;
        loss.awaited = false;
        if (const auto& tell = worker.domain_.process.host.on_peer_lost) tell(*loss.peer);
        std::unique_lock hold(worker.lock());
        const std::vector<Layer> layers = worker.layers_.all();
        hold.unlock();
        for (const Layer& layer : layers) {
            if (layer.on_peer_lost) layer.on_peer_lost(layer.context, *loss.peer);
        }
    };
    mailbox().post(notice, true);
}

void Worker::send_handshake(const Path& path, ByteView bytes) {
    if (Destination* to = set_.datagrams.destination_of(path, set_.datagrams.mtu()))
        to->port.send(*to, path.remote_datagram_qpn, bytes);
}

}  // namespace openib
