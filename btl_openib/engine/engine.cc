#include "btl_openib/engine/engine.h"

#include <fmt/format.h>

#include "btl_openib/base/error.h"
#include "btl_openib/engine/service.h"

namespace openib {
namespace {

// Callbacks can keep adding events, and the caller has other things to poll.
constexpr int kMostEventsPerCall = 256;

}  // namespace

Engine::Engine(const Config& config, Fabric fabric, Host host)
    : core_(config, std::move(fabric), std::move(host)), published_card_(core_.card) {
    core_.peer_named(core_.host.directory.self()).card = core_.card;
    core_.host.directory.publish_card(encode_card(published_card_));
    service_ = std::make_unique<Service>(core_, inbound_);
}

Engine::~Engine() = default;

Peer& Engine::reach(ProcessName process) {
    std::unique_lock hold(core_.lock);
    Peer& peer = core_.peer_named(process);
    ++peer.users;
    if (peer.is_self) return peer;
    if (!peer.card) {
        hold.unlock();
        const auto bytes = core_.host.directory.fetch_card(process);
        if (!bytes)
            throw Error(
                fmt::format("rank {} has published no address. Check that openib is installed and "
                            "selected on its host",
                            process.rank));
        Card card = decode_card(*bytes);
        hold.lock();
        if (!peer.card) peer.card = std::move(card);
        core_.connector.introduce(process);
    }
    // By the published card: a port that is down just now is no reason to refuse a peer for good.
    if (peer.links.empty() &&
        candidate_paths(published_card_, *peer.card, core_.config.fabric).empty()) {
        throw Error(fmt::format("no path joins {}: {}", core_.name_both_ends(peer, nullptr),
                                explain_no_path(published_card_, *peer.card, core_.config.fabric)));
    }
    return peer;
}

void Engine::release(Peer& peer) {
    const std::lock_guard hold(core_.lock);
    --peer.users;
}

void Engine::set_handler(uint8_t first_tag, uint8_t last_tag, Handler handler) {
    core_.lock.lock();
    while (core_.in_background_call) {
        core_.lock.unlock();
        std::this_thread::yield();
        core_.lock.lock();
    }
    core_.handlers.set(first_tag, last_tag, handler);
    core_.lock.unlock();
}

void Engine::wake(Peer& peer) {
    const std::lock_guard hold(core_.lock);
    if (!peer.open() || peer.is_self) return;
    peer.control.solicit(false);
    core_.pump(peer);
}

bool Engine::prefers_rdma(Peer& peer) {
    const std::lock_guard hold(core_.lock);
    return peer.open();
}

void Engine::deliver_in_background(Peer& peer, const Slot& message) {
    core_.mailbox.post_copy(&peer, message.header.tag,
                            {message.payload, message.header.length - sizeof(SlotHeader)});
    after_ring_message(peer);
    core_.run_background();
    core_.lock.unlock();
}

Buffer* Engine::allocate(Peer& peer, size_t size) {
    const std::lock_guard hold(core_.lock);
    return peer.sender.allocate(size);
}

Buffer* Engine::allocate_if_clear(Peer& peer, size_t size) {
    const std::lock_guard hold(core_.lock);
    return peer.lost || peer.sender.congested() ? nullptr : peer.sender.allocate(size);
}

void Engine::discard(Buffer* buffer) {
    const std::lock_guard hold(core_.lock);
    openib::release(buffer);
}

Engine::Sent Engine::send(Peer& peer, Buffer* buffer, uint8_t tag, size_t size,
                          Completion* departure) {
    buffer->tag = tag;
    buffer->size = size;
    buffer->departure = nullptr;
    const std::lock_guard hold(core_.lock);
    if (!peer.open()) [[unlikely]] {
        openib::release(buffer);
        return peer.lost ? Sent::kLost : Sent::kDone;
    }
    if (peer.is_self) [[unlikely]] {
        buffer->data = payload_of(*buffer);
        buffer->owner = &peer;
        core_.mailbox.post(buffer);
        return Sent::kDone;
    }
    if (peer.sender.ring_is_open(size)) {
        const auto fill = [&](std::byte* to) { std::memcpy(to, payload_of(*buffer), size); };
        if (!peer.sender.send_in_ring(tag, size, core_.counters, fill)) core_.pump(peer);
        openib::release(buffer);
        return Sent::kDone;
    }
    // A process that only sends never calls progress(), where acknowledgements are read.
    if (peer.sender.far_ahead() || peer.sender.blocked()) inbound_.absorb();
    const bool numbered = peer.sender.post_at_once(buffer);
    if (numbered && !peer.sender.blocked()) return Sent::kDone;
    if (!numbered) peer.sender.enqueue(buffer);
    core_.pump(peer);
    if (peer.sender.blocked()) {
        inbound_.absorb_ring(peer);
        core_.pump(peer);
    }
    if (!departure || !peer.sender.congested()) return Sent::kDone;
    buffer->departure = departure;  // it is the last of the backlog
    return Sent::kHeldBack;
}

void Engine::start(Peer& peer, Transfer& transfer) {
    const std::lock_guard hold(core_.lock);
    if (!peer.open()) [[unlikely]] {
        core_.lose(peer, "A put, get or atomic was aimed at the peer after it had finalized");
        core_.mailbox.post(transfer, true);
        return;
    }
    if (!peer.transfers.start(transfer)) core_.pump(peer);
}

void Engine::after_ring_message(Peer& peer) {
    if (peer.receiver.needs_settling()) {
        if (!peer.receiver.settle()) inbound_.reject(peer, nullptr, "a malformed fragment");
        // One busy ring must starve neither the adapters nor the other rings.
        core_.mailbox.wants_attention = true;
        std::rotate(core_.polled.begin(), core_.polled.begin() + 1, core_.polled.end() - 1);
    }
    if (peer.receiver.owes_ack() || peer.sender.eager_for_acks()) core_.pump(peer);
}

int Engine::progress_slowly(Deliverer deliver) {
    core_.attended = true;
    // A process whose peers are all on its own host should pay next to nothing.
    if (!core_.link_commons.by_slot.empty()) inbound_.poll();
    int events = 0;
    while (events < kMostEventsPerCall && run_one_event(deliver)) ++events;
    if (core_.mailbox.has_background()) [[unlikely]]
        events += core_.run_background();
    if (core_.pools.starved) [[unlikely]]
        core_.relieve_pools();
    core_.mailbox.wants_attention = !core_.mailbox.empty();
    core_.lock.unlock_and_give_way();
    return events;
}

bool Engine::run_one_event(Deliverer deliver) {
    const auto unlocked = [this](auto call) {
        core_.lock.unlock();
        call();
        core_.lock.lock();
    };
    if (Completion* completion = core_.mailbox.take_completion()) {
        unlocked([&] { completion->run(*completion); });
    } else if (Buffer* message = core_.mailbox.take_message()) {
        Peer& peer = *static_cast<Peer*>(message->owner);
        unlocked([&] {
            deliver.call(deliver.context, peer, message->tag, {message->data, message->size});
            openib::release(message);
        });
        if (peer.control.withholds_ack()) core_.pump(peer);
    } else if (!inbound_.has_completions()) {
        return false;
    } else if (const auto arrival = inbound_.handle_next(true)) {
        unlocked([&] {
            deliver.call(deliver.context, peer_of(*arrival->link), arrival->tag, arrival->bytes);
        });
        inbound_.finish(*arrival);
    }
    return true;
}

Counters Engine::counters() {
    const std::lock_guard hold(core_.lock);
    const auto cache = core_.cache.hold_counters();
    return core_.counters;
}

}  // namespace openib
