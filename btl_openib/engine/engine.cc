#include "btl_openib/engine/engine.h"

#include <fmt/format.h>

#include <thread>

#include "btl_openib/base/error.h"
#include "btl_openib/engine/cards.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/service.h"
#include "btl_openib/fabric/backend_choice.h"

namespace openib {
namespace {

// Callbacks can keep adding events, and the caller has other things to poll.
constexpr int kMostEventsPerCall = 256;

}  // namespace

Engine::Engine(const Config& config, Fabric fabric, Host host)
    : process_(config, std::move(fabric), std::move(host)), worker_(process_) {
    process_.host.directory.publish_card(encode_card(process_.card));
    try {
        process_.control.start();
        service_ = std::make_unique<Service>(worker_);
    } catch (const std::exception&) {
        worker_.shut_down();
        throw;
    }
}

Engine::~Engine() { close(); }

// The order of shutdown: the progress thread parts from the peers and ends; the control plane ends;
// the queue pairs go; then the memory that they reach, the adapters' queues, and the devices.
void Engine::close() {
    if (!service_) return;
    service_.reset();
    worker_.shut_down();
}

Peer& Engine::reach(ProcessName process) {
    std::unique_lock hold(worker_.lock);
    Peer& peer = worker_.peers.named(process);
    ++peer.users;
    hold.unlock();
    try {
        if (!peer.is_self) check_reachable(peer);
    } catch (const std::exception&) {
        release(peer);
        throw;
    }
    return peer;
}

void Engine::check_reachable(Peer& peer) {
    const ProcessName process = peer.name;
    std::unique_lock hold(worker_.lock);
    if (!peer.contact.has_card()) {
        hold.unlock();
        const auto bytes = process_.host.directory.fetch_card(process);
        if (!bytes)
            throw Error(
                fmt::format("rank {} has published no address. Check that openib is installed and "
                            "selected on its host",
                            process.rank));
        Card card = decode_card(*bytes);
        hold.lock();
        learn_card(worker_, peer, std::move(card), false);
    }
    if (!peer.links.empty() || !peer.contact.has_card()) return;
    // By the published card: a port that is down just now is no reason to refuse a peer for good.
    const FabricConfig& config = process_.config.fabric;
    const Card& theirs = peer.contact.host_card();
    if (!worker_.hosts.can_reach(peer.contact, process_.card)) {
        throw Error(fmt::format("no path joins {}: {}", worker_.name_both_ends(peer, nullptr),
                                explain_no_path(process_.card, theirs, config)));
    }
}

void Engine::retain(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    ++peer.users;
}

void Engine::release(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    peer.released = true;
    if (--peer.users != 0 || peer.name.job == process_.name.job) return;
    peer.wanted_at = Clock::now();
    worker_.work.add(peer);
}

void Engine::set_handler(uint8_t first_tag, uint8_t last_tag, Handler handler) {
    const std::lock_guard hold(worker_.lock);
    while (worker_.in_background_call) worker_.lock.without(std::this_thread::yield);
    process_.handlers.set(first_tag, last_tag, handler);
}

// Every datagram wakes its receiver anyway.
void Engine::wake(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    if (!peer.open() || peer.is_self || (peer.takes_datagrams() && !peer.sender.link())) return;
    peer.notices.solicit(false);
    worker_.pump(peer);
}

void Engine::wake_behind_messages(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    if (!peer.open() || peer.is_self) return;
    worker_.wake_behind_messages(peer);
    worker_.pump(peer);
}

void Engine::wake_behind_messages_soon(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    if (!peer.open() || peer.is_self) return;
    peer.owes_wake = true;
    worker_.work.add(peer);
}

void Engine::run_later(Completion& completion) {
    const std::lock_guard hold(worker_.lock);
    later_.push(&completion);
}

void Engine::finish_in_background(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    peer.background_transfers = true;
    worker_.work.add(peer);
}

void Engine::set_stand_in(std::function<bool()> stand_in) {
    const std::lock_guard hold(worker_.lock);
    while (worker_.standing_in) worker_.lock.without(std::this_thread::yield);
    worker_.stand_in = std::move(stand_in);
}

bool Engine::offer_waiting(const std::function<bool(Peer&, uint8_t, ByteView)>& take) {
    const std::lock_guard hold(worker_.lock);
    Mailbox& mailbox = worker_.mailbox;
    Queue<Buffer> left;
    ++worker_.deliveries;
    for (int taken = 0; taken < kMostEventsPerCall && mailbox.has_messages();) {
        Buffer* message = mailbox.take_message();
        bool wanted = false;
        worker_.lock.without([&] {
            wanted = take(*message->sender, message->tag, {message->data, message->size});
        });
        wanted ? openib::release(message) : left.push(message);
        taken += wanted;
    }
    --worker_.deliveries;
    const bool stopped = mailbox.has_messages();
    mailbox.put_back(left);
    if (worker_.inbound.has_paused() && mailbox.has_drained()) worker_.inbound.resume_all();
    return stopped;
}

// What was sent after its goodbye waits for its next session, which can answer.
Presence Engine::presence_of(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    if (!peer.heard_goodbye) return Presence::kPresent;
    if (peer.state != Peer::State::kGone) return Presence::kLeaving;
    if (!peer.sender.idle()) return Presence::kPresent;
    return worker_.mailbox.has_messages() ? Presence::kLeaving : Presence::kLeft;
}

bool Engine::prefers_rdma(Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    return peer.open() && (peer.connected() || !worker_.datagrams.reaches(peer));
}

bool Engine::reads_large_messages(Peer& peer) {
    return process_.config.read_large_messages && prefers_rdma(peer);
}

DeviceSet Engine::adapters_for(const Peer& peer) {
    if (std::has_single_bit(process_.registrar.in_use())) return kAllDevices;
    const std::lock_guard hold(worker_.lock);
    return openib::adapters_for(worker_, peer);
}

std::optional<Engine::Loop> Engine::loop_through(uint8_t device) {
    const std::lock_guard hold(worker_.lock);
    for (const Port& port : process_.fabric.ports) {
        if (port.device->index == device && port.active && !port.card.addresses.empty() &&
            !port.pkey_indices.empty())
            return Loop{port.device, loopback_route(port, process_.config.queue_pair)};
    }
    return std::nullopt;
}

std::byte* Engine::reserve(Peer& peer, size_t size) {
    std::byte* place =
        size <= kRingPayload && peer.open() && peer.watched ? peer.sender.reserve(size) : nullptr;
    if (!place) worker_.lock.unlock();
    return place;
}

void Engine::commit(Peer& peer, uint8_t tag, size_t size) {
    if (!peer.sender.commit(tag, size)) [[unlikely]]
        worker_.pump(peer);
    worker_.lock.unlock();
}

Buffer* Engine::allocate(Peer& peer, size_t size) {
    const std::lock_guard hold(worker_.lock);
    return peer.sender.allocate(size);
}

Buffer* Engine::allocate_if_clear(Peer& peer, size_t size) {
    const std::lock_guard hold(worker_.lock);
    return peer.lost || peer.sender.congested() ? nullptr : peer.sender.allocate(size);
}

void Engine::discard(Buffer* buffer) {
    const std::lock_guard hold(worker_.lock);
    openib::release(buffer);
}

Engine::Sent Engine::send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size,
                          Completion* local_completion) {
    buffer->tag = tag;
    buffer->size = size;
    buffer->local_completion = nullptr;
    Sender& sender = peer.sender;
    const std::lock_guard hold(worker_.lock);
    if (worker_.pools.ran_short) [[unlikely]]
        worker_.relieve_pools();
    if (!peer.open() || peer.is_self) [[unlikely]]
        return send_unless_lost(peer, buffer);
    if (sender.ring_is_open(size)) {
        const auto fill = [&](std::byte* to) { std::memcpy(to, payload_of(*buffer), size); };
        if (!sender.send_in_ring(tag, size, worker_.counters, fill)) worker_.pump(peer);
        openib::release(buffer);
        return Sent::kDone;
    }
    // A process that only sends never calls progress(), where acknowledgements are read.
    if (sender.far_ahead() || sender.blocked()) {
        worker_.inbound.absorb();
        if (!peer.open()) return send_unless_lost(peer, buffer);
    }
    worker_.watch(peer);
    const bool numbered = sender.post_at_once(buffer);
    if (numbered && !sender.blocked()) return Sent::kDone;
    if (!numbered) sender.enqueue(buffer);
    worker_.pump(peer);
    if (sender.blocked() && peer.receiver.has_ring()) {
        worker_.inbound.absorb_ring(peer);
        worker_.pump(peer);
    }
    if (!local_completion || is_background(tag) || !sender.congested()) return Sent::kDone;
    buffer->local_completion = local_completion;  // it is the last of the backlog
    return Sent::kHeldBack;
}

bool Engine::hold_back_if_waiting(Peer& peer, Completion& local_completion) {
    const std::lock_guard hold(worker_.lock);
    Buffer* latest = peer.open() ? peer.sender.latest_waiting() : nullptr;
    if (!latest || latest->local_completion) return false;
    latest->local_completion = &local_completion;
    return true;
}

// To ourselves, or to a peer that has finalized and may start again.
Engine::Sent Engine::send_unless_lost(Peer& peer, Buffer* buffer) {
    const bool waits_for_restart = !worker_.closing && buffer->tag != kDispensableTag &&
                                   (buffer->tag != kCancelTag || !peer.sender.idle());
    if (peer.lost || (!peer.open() && !waits_for_restart)) {
        openib::release(buffer);
        return peer.lost ? Sent::kLost : Sent::kDone;
    }
    if (peer.is_self) {
        buffer->data = payload_of(*buffer);
        buffer->sender = &peer;
        worker_.mailbox.post(buffer);
    } else {
        peer.sender.enqueue(buffer);
        worker_.work.add(peer);
    }
    return Sent::kDone;
}

void Engine::start(Peer& peer, Transfer& transfer) {
    const std::lock_guard hold(worker_.lock);
    if (!peer.open()) [[unlikely]] {
        if (!worker_.closing)
            worker_.lose(peer, "A put, get or atomic was aimed at the peer after it had finalized");
        worker_.mailbox.post(transfer, true);
        return;
    }
    worker_.transfers_of(peer).start(transfer) ? worker_.watch(peer) : worker_.pump(peer);
}

void Engine::after_ring_message(Peer& peer, const SmallMessage& message) {
    const bool background = message.header.tag >= kFirstBackgroundTag;
    // Passing through the mailbox would cost a copy, and keep the next poll from the rings.
    const bool at_once = background && !worker_.in_background_call &&
                         !worker_.mailbox.has_background() && !peer.receiver.at_checkpoint();
    const ByteView payload(message.payload, message.size());
    if (background && !at_once) worker_.mailbox.post_copy(peer, message.header.tag, payload);
    attend_to_ring(peer);
    if (at_once) {
        worker_.in_background_call = true;
        worker_.lock.without([&] { dispatch(peer, message.header.tag, payload); });
        worker_.in_background_call = false;
    }
    if (background && worker_.mailbox.has_background()) worker_.run_background();
}

void Engine::attend_to_ring(Peer& peer) {
    if (peer.receiver.at_checkpoint()) {
        if (!peer.receiver.catch_up({worker_.mailbox, peer}))
            worker_.inbound.reject(peer, nullptr, "a malformed fragment");
        // One busy ring must starve neither the adapters nor the other rings.
        worker_.mailbox.wants_attention = true;
        std::vector<Peer*>& polled = worker_.polled;
        std::rotate(polled.begin(), polled.begin() + 1, polled.end() - 1);
    }
    if (peer.receiver.owes_ack() || peer.sender.eager_for_acks()) worker_.pump(peer);
}

int Engine::progress_slowly(Deliverer deliver, bool has_polled) {
    worker_.attended = true;
    if (!has_polled && worker_.in_use) worker_.inbound.poll();
    int events = 0;
    while (events < kMostEventsPerCall && run_one_event(deliver)) ++events;
    if (Completion* completion = later_.pop()) [[unlikely]] {
        worker_.lock.without([&] { completion->run(*completion); });
        ++events;
    }
    if (worker_.mailbox.has_background()) [[unlikely]]
        events += worker_.run_background();
    if (worker_.pools.ran_short) [[unlikely]]
        worker_.relieve_pools();
    worker_.mailbox.wants_attention = !worker_.mailbox.empty();
    worker_.lock.unlock_and_give_way();
    return events;
}

bool Engine::run_one_event(Deliverer deliver) {
    Inbound& inbound = worker_.inbound;
    const auto deliver_unlocked = [&](Peer& peer, uint8_t tag, ByteView bytes) {
        ++worker_.deliveries;
        worker_.lock.without([&] { deliver.call(deliver.context, peer, tag, bytes); });
        --worker_.deliveries;
    };
    if (Completion* completion = worker_.mailbox.take_completion()) {
        worker_.lock.without([&] { completion->run(*completion); });
    } else if (Buffer* message = worker_.mailbox.take_message()) {
        deliver_unlocked(*message->sender, message->tag, {message->data, message->size});
        openib::release(message);
        if (inbound.has_paused() && worker_.mailbox.has_drained()) inbound.resume_all();
    } else if (!inbound.has_completions()) {
        return false;
    } else if (const auto arrival = inbound.handle_next(true)) {
        deliver_unlocked(*arrival->peer, arrival->tag, arrival->bytes);
        inbound.finish(*arrival);
    }
    return true;
}

void Engine::confine_transfers(std::optional<uint8_t> local_port) {
    const std::lock_guard hold(worker_.lock);
    worker_.transfer_context.only_port = local_port;
}

bool Engine::has_acknowledged_all(const Peer& peer) {
    const std::lock_guard hold(worker_.lock);
    return !peer.lost && peer.sender.idle();
}

std::vector<PeerSummary> Engine::peer_summaries() {
    const std::lock_guard hold(worker_.lock);
    std::vector<PeerSummary> summaries;
    for (const auto& [key, peer] : worker_.peers.all()) {
        if (peer.is_self) continue;
        const bool has_ring = peer.receiver.has_ring() || peer.sender.ring_seed() != 0;
        summaries.push_back({peer.name,
                             peer_state(peer.connected(), has_ring, peer.counted_on_datagrams),
                             peer.parkings, peer.datagrams.retransmissions()});
    }
    return summaries;
}

// Some change outside the data lock.
Counters Engine::counters() {
    const std::lock_guard hold(worker_.lock);
    Counters copy;
    for (const CounterField& field : kCounterFields)
        copy.*field.member =
            std::atomic_ref(worker_.counters.*field.member).load(std::memory_order_relaxed);
    return copy;
}

}  // namespace openib
