#include "btl_openib/engine/core.h"

#include <fmt/format.h>

#include <climits>

namespace openib {
namespace {

// A small budget buys a few short rings, not one long one.
constexpr size_t kFewestRings = 4;
constexpr uint32_t kFewestRingSlots = 2;
constexpr size_t kSmallBuffersAtFirst = 16;

bool all_can_share_receives(const Fabric& fabric) {
    // On iWARP a send that finds no receive ends the connection, and credits cannot span peers.
    const auto can_share = [](const auto& device) {
        return !device->iwarp && device->limits.max_srq_depth >= kLeastReceives;
    };
    return fabric.receives.shared && std::ranges::all_of(fabric.devices, can_share);
}

Card blank_card(const Config& config, const Fabric& fabric) {
    Card card;
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), host.size() - 1);
    card.host = host.data();
    card.secret = random_word();
    const auto has_atomics = [](const Port& port) { return port.device->limits.atomics; };
    const auto port = std::ranges::find_if(fabric.ports, has_atomics);
    if (config.atomics == AtomicsMode::kAuto && port != fabric.ports.end())
        card.atomic_device = port->device->index;
    return card;
}

std::deque<DeviceQueues> open_queues(const Config& config, Fabric& fabric, BufferPool& receive_pool,
                                     const MemoryBudget& budget) {
    std::deque<DeviceQueues> queues;
    for (const auto& device : fabric.devices) {
        queues
            .emplace_back(*device, receive_pool, budget, fabric.receives.shared && !device->iwarp,
                          config.queue_pair.cq_size)
            .open();
    }
    return queues;
}

uint32_t slots_per_ring(const Config& config, const MemoryBudget& budget) {
    const size_t affordable = budget.ring_bytes / kFewestRings / sizeof(Slot);
    return std::bit_floor(std::clamp<size_t>(std::min<size_t>(config.ring_slots, affordable),
                                             kFewestRingSlots, kWindow));
}

std::string name_end(ProcessName name, bool with_job, const Card* card,
                     std::optional<size_t> port) {
    std::string text = fmt::format("rank {}", name.rank);
    if (with_job) text += fmt::format(" of job {:#x}", name.job);
    if (!card) return text;
    text += " on " + card->host;
    if (port && *port < card->ports.size()) text += " (" + card->ports[*port].name + ")";
    return text;
}

}  // namespace

Core::Core(Config settings, Fabric opened, Host embedder)
    : counters(embedder.counters),
      config(std::move(settings)),
      host(std::move(embedder)),
      fabric(std::move(opened)),
      card(blank_card(config, fabric)),
      budget(plan_memory(config, fabric.receives, all_can_share_receives(fabric),
                         fabric.devices.size(), pinnable_bytes())),
      registrar(fabric.devices, card.atomic_device, counters),
      cache(registrar, host.memory_events, budget.cache, counters),
      pools(cache, budget, config.max_pool_buffers),
      receive_pool(cache, SendPools::buffer_size(budget.receive_payload), SIZE_MAX, kLocalWrite),
      probe(cache, sizeof(uint64_t), kRemoteRead),
      queues(open_queues(config, fabric, receive_pool, budget)),
      link_commons{config.queue_pair, budget, receive_pool, agenda, counters, {}, {}},
      resources{config,
                counters,
                cache,
                pools,
                mailbox,
                agenda,
                probe,
                std::min<size_t>(config.max_rails, fabric.ports.size()),
                std::min(budget.ring_bytes / sizeof(Slot), size_t{2} * config.max_rings * kWindow),
                card.atomic_device ? &queues[*card.atomic_device] : nullptr},
      connector(config, fabric, queues, link_commons, cache, host.directory, card,
                [this](ProcessName name) -> Connection* {
                    Peer& peer = peer_named(name);
                    return peer.open() ? &peer : nullptr;
                }),
      ring_slots_(slots_per_ring(config, budget)),
      most_rings_(
          fabric.use_rings
              ? std::min<size_t>(config.max_rings, budget.ring_bytes / (ring_slots_ * sizeof(Slot)))
              : 0) {
    // With these, every message can get through however little more can be registered.
    pools.small().reserve(kSmallBuffersAtFirst);
    pools.large().reserve(1);
    probe_sink = pools.small().take_beyond_cap();
}

Peer& Core::peer_named(ProcessName name) {
    return peers.try_emplace(name.key(), resources, name, name == host.directory.self())
        .first->second;
}

void Core::pump(Peer& peer) {
    if (peer.open()) {
        if (!peer.sender.link() && !peer.is_self) {
            peer.control.pump();  // a link's hello goes before its data
            Link* link = peer.first_ready_link();
            if (link && !link->hello_due) peer.sender.bind(*link);
        }
        peer.sender.pump();
        if (!peer.transfers.idle()) peer.transfers.pump();
    }
    peer.control.pump();

    // Atomics that this process serves to others must finish while the application is away.
    const bool transfers_wait =
        !peer.transfers.idle() && (peer.is_self || peer.transfers.blocked());
    if (peer.open() && (peer.sender.blocked() || transfers_wait)) {
        peer.seeking_since || peer.first_ready_link() ? agenda.add(peer) : agenda.add_urgent(peer);
    } else if (peer.control.pending() && peer.first_ready_link()) {
        agenda.add(peer);
    }
}

void Core::consider_ring(Peer& peer, uint32_t messages) {
    Receiver& receiver = peer.receiver;
    if (receiver.has_ring() || polled.size() > most_rings_) return;
    receiver.small_messages += messages;
    if (receiver.small_messages < config.ring_threshold) return;
    receiver.small_messages = 0;
    try {
        receiver.create_ring(cache, ring_slots_);
    } catch (const std::system_error&) {
        return;  // sends do as well
    }
    polled.insert(polled.end() - 1, &peer);
    peer.control.notify(Kind::kRingOffer, receiver.ring_offer());
}

void Core::take_back_ring(Peer& peer) {
    peer.receiver.absorb_ring();
    peer.receiver.close();
    std::erase(polled, &peer);
}

void Core::relieve_pools() {
    pools.starved = false;
    for (Peer* peer : watched) {
        if (peer->sender.keeps_buffers() && peer->sender.first_wait())
            peer->control.solicit(closing);
        if (peer->has_work()) pump(*peer);
    }
}

int Core::run_background() {
    if (std::exchange(in_background_call, true)) return 0;
    int events = 0;
    for (; mailbox.has_background(); ++events) {
        Completion* completion = mailbox.background_completions.pop();
        Buffer* message = completion ? nullptr : mailbox.background_messages.pop();
        lock.unlock();
        if (completion) {
            completion->run(*completion);
        } else {
            handlers.dispatch(*static_cast<Peer*>(message->owner), message->tag,
                              {message->data, message->size});
            release(message);
        }
        lock.lock();
    }
    in_background_call = false;
    return events;
}

void Core::lose(Peer& peer, std::string_view reason) {
    if (std::exchange(peer.lost, true)) return;
    if (peer.state < Peer::State::kClosing) peer.state = Peer::State::kClosing;
    for (const auto& link : peer.links) {
        if (link->state < Link::State::kReady)
            peer.note_fault(link->path, "no answer to the handshake");
        link->fail({});
    }
    agenda.add_urgent(peer);

    const Fault* fault = peer.first_fault ? &*peer.first_fault : nullptr;
    const std::string cause = fault ? fault->cause + ". " : "";
    host.log.report(
        "lost", fmt::format("lost the connection between {}: {}{}.",
                            name_both_ends(peer, fault ? &fault->path : nullptr), cause, reason));
    LossNotice& notice = losses_.emplace_back(LossNotice{{}, this, &peer});
    notice.run = [](Completion& completion) {
        const auto& loss = static_cast<LossNotice&>(completion);
        if (loss.core->host.on_peer_lost) loss.core->host.on_peer_lost(*loss.peer);
    };
    mailbox.post(notice, true);
}

std::string Core::name_both_ends(const Peer& peer, const Path* path) const {
    const ProcessName self = host.directory.self();
    const auto port = [&](uint8_t Path::*end) {
        return path ? std::optional<size_t>(path->*end) : std::nullopt;
    };
    return name_end(self, false, &card, port(&Path::local_port)) + " and " +
           name_end(peer.name, peer.name.job != self.job, peer.card ? &*peer.card : nullptr,
                    port(&Path::remote_port));
}

}  // namespace openib
