#include "btl_openib/engine/worker.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/dialling.h"
#include "btl_openib/engine/events.h"
#include "btl_openib/fabric/backend_choice.h"

namespace openib {
namespace {

constexpr size_t kSmallBuffersAtFirst = 16;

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

Worker::Worker(Process& process)
    : counters(process.host.counters),
      process(process),
      config(process.config),
      timeouts(process.timeouts),
      ports(process.fabric.ports),
      provisioner(process.cache, process.control, lock),
      pools(process.budget, config.max_pool_buffers),
      receive_pool(SendPools::buffer_size(process.budget.receive_payload), SIZE_MAX, kLocalWrite),
      probe(process.cache, sizeof(uint64_t), kRemoteRead | kOrdered),
      link_context{config,          timeouts,    process.budget, counters, process.cache,
                   process.control, provisioner, lock,           work,     receive_pool},
      slots(link_context),
      hosts(config.fabric),
      channel_context{config,
                      counters,
                      pools,
                      mailbox,
                      provisioner,
                      probe,
                      ports,
                      std::min(process.budget.ring_bytes / sizeof(Slot),
                               size_t{2} * config.max_rings * slots_with_spares(kWindow))},
      transfer_context{config, counters, pools, mailbox, process.cache, hosts},
      datagrams(*this),
      rings(*this),
      parking(*this),
      inbound(*this),
      admission(*this),
      connector(link_context, ports, adapters, process.host.directory, process.host.log,
                process.card.secret, admission),
      peers(channel_context, process.name) {
    // With these, every message can get through however little more can be registered.
    const auto stock = [this](BufferPool& pool, size_t count) {
        provisioner.stock(pool, [&] { return count - std::min(count, pool.free()); });
    };
    stock(pools.small(), kSmallBuffersAtFirst);
    stock(pools.large(), 1);
    probe_sink = pools.small().take_beyond_cap();

    Card& card = process.card;
    for (Port& port : process.fabric.ports) {
        if (!port.active) continue;
        open_port(port);
        card.ports.push_back(port.card);
    }
    hosts.set_own_card(card);
    hosts.learn(peers.named(process.name).contact, card);
    transfer_context.most_rails = std::min<size_t>(config.max_rails, card.ports.size());
    if (card.atomic_device) transfer_context.atomic_adapter = adapters[*card.atomic_device].get();
}

void Worker::open_port(Port& fresh) {
    Device& device = *fresh.device;
    fresh.queue_pairs_per_rail =
        config.queue_pairs_per_rail != 0
            ? config.queue_pairs_per_rail
            : queue_pairs_to_fill(fresh.card, process.local_size / ports.size());
    if (!adapters[device.index]) {
        const auto [backend, failures] = choose_backend(fresh, config.queue_pair);
        if (!failures.empty())
            process.host.log.report(
                "backend",
                fmt::format("{} The {} one is used; set btl_openib_backend to {} to skip the test.",
                            fmt::join(failures, " "), name_of(backend), name_of(backend)));
        process.trace(fmt::format("{} uses the {} back end", device.name, name_of(backend)));
        auto adapter = std::make_unique<Adapter>(link_context, device, backend,
                                                 process.fabric.receives.shared, process.name.rank);
        const std::lock_guard hold(lock);
        open_adapters.push_back(adapter.get());
        adapters[device.index] = std::move(adapter);
        work.wake();
    }
    datagrams.open_port(fresh);
    connector.listen(fresh);
}

// The control plane's last tasks still use the peers and their links. Links go before the rings,
// pools and adapters that their queue pairs reach, which the members' order then frees.
void Worker::shut_down() {
    {
        const std::lock_guard hold(lock);
        closing = true;
        datagrams.shut_down();
    }
    process.control.post([this] { connector.close(); });
    process.control.stop();
    process.control.run_pending();  // if its threads never started
    for (Peer* peer : linked) peer->links.clear();
    process.control.run_pending();
    if (process.host.on_messages_lost &&
        std::ranges::any_of(losses_, &LossNotice::hides_lost_messages))
        process.host.on_messages_lost();
}

void Worker::post(Peer& peer) {
    Sender& sender = peer.sender;
    if (peer.open()) [[likely]] {
        if (!sender.link() && !peer.links.empty() && !peer.is_self) [[unlikely]] {
            peer.notices.pump(channel_context, peer.links, peer.receiver);  // hellos go first
            if (Link* link = fastest_link(peer.links)) sender.bind(*link);
            datagrams.on_route_changed(peer);
        }
        sender.pump();
        if (const uint64_t seed = sender.take_returned_ring()) [[unlikely]]
            peer.notices.queue(Kind::kRingReturn, bytes_of(Subject{seed}));
        if (peer.transfers) peer.transfers->pump();
        if (!sender.link() || peer.datagrams.owes_ack()) [[unlikely]]
            datagrams.post(peer);
    }
    peer.notices.pump(channel_context, peer.links, peer.receiver);
}

void Worker::pump(Peer& peer) {
    post(peer);
    watch(peer);
    const Sender& sender = peer.sender;
    const TransferQueue* transfers = peer.transfers.get();
    // Atomics that this process serves to others must finish while the application is away.
    const bool transfers_wait = transfers && (transfers->blocked() || transfers->lacks_rails ||
                                              (peer.is_self && !transfers->idle()));
    const bool on_datagrams = (!sender.link() && !sender.idle()) || peer.datagrams.owes_ack();
    if (!sender.blocked() && !transfers_wait && !on_datagrams && !peer.notices.pending()) return;
    should_start_dialling(*this, peer) ? work.add_urgent(peer) : work.add(peer);
}

void Worker::wake_behind_messages(Peer& peer) const {
    peer.owes_wake = peer.sender.blocked();
    if (peer.owes_wake || !peer.sender.link()) return;  // every datagram wakes its receiver
    peer.notices.heard_on(*peer.sender.link());
    peer.notices.solicit(closing);
}

void Worker::relieve_pools() {
    pools.ran_short = false;
    bool grew = false;
    lock.without([&] {
        for (BufferPool& pool : pools.all()) grew = provisioner.grow(pool) || grew;
    });
    for (Peer* peer : linked) {
        if (!grew && peer->sender.keeps_buffers() && peer->sender.take_turn_to_solicit())
            peer->notices.solicit(closing);
        if (peer->has_work() || peer->notices.pending()) pump(*peer);
    }
}

int Worker::run_background() {
    if (std::exchange(in_background_call, true)) return 0;
    int events = 0;
    for (; mailbox.has_background(); ++events) {
        Completion* completion = mailbox.background_completions.pop();
        Buffer* message = completion ? nullptr : mailbox.background_messages.pop();
        lock.without([&] {
            if (completion) return completion->run(*completion);
            process.handlers.dispatch(*message->sender, message->tag,
                                      {message->data, message->size});
            release(message);
        });
    }
    in_background_call = false;
    return events;
}

bool Worker::run_stand_in() {
    if (!stand_in || !mailbox.has_messages()) return false;
    bool again = false;
    standing_in = true;
    lock.without([&] { again = stand_in(); });
    standing_in = false;
    return again;
}

void Worker::lose(Peer& peer, std::string_view reason) {
    if (std::exchange(peer.lost, true)) return;
    peers.set_state(peer, Peer::State::kClosing);
    work.add_urgent(peer);
    const std::optional<Fault>& fault = peer.connection().first_fault;
    const Path* path = fault ? &fault->path : nullptr;
    health::Event event = event_between(*this, health::Kind::kLoss, peer, path);
    event.cause = fmt::format("{}{}", fault ? fault->failure.text() + ". " : "", reason);
    process.host.log.report("lost", health::describe(event));
    record(*this, std::move(event));
    LossNotice& notice = losses_.emplace_back(
        LossNotice{{}, &process.host, &peer, lacks_last_messages(*this, peer)});
    notice.run = [](Completion& completion) {
        auto& loss = static_cast<LossNotice&>(completion);
        loss.hides_lost_messages = false;
        if (loss.host->on_peer_lost) loss.host->on_peer_lost(*loss.peer);
    };
    mailbox.post(notice, true);
}

std::string Worker::name_both_ends(const Peer& peer, const Path* path) const {
    const auto port = [&](uint8_t Path::*end) {
        return path ? std::optional<size_t>(path->*end) : std::nullopt;
    };
    return name_end(process.name, false, &hosts.own_card(), port(&Path::local_port)) + " and " +
           name_end(peer.name, peer.name.job != process.name.job,
                    peer.contact.has_card() ? &peer.contact.host_card() : nullptr,
                    port(&Path::remote_port));
}

void Worker::trace(std::string_view event, const Peer& peer, const Path* path) const {
    if (!process.tracing()) return;
    process.trace(fmt::format("{} {}{}", event, name_both_ends(peer, path),
                              path ? ": " + describe(*path) : ""));
}

}  // namespace openib
