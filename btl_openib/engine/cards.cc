#include "btl_openib/engine/cards.h"

#include "btl_openib/engine/closing.h"

namespace openib {
namespace {

std::optional<Card> fetch(const Process& process, ProcessName name, bool newest) {
    DataLock::forbid("a card's look-up");
    Directory& directory = process.host.directory;
    try {
        if (const auto bytes =
                newest ? directory.fetch_newest_card(name) : directory.fetch_card(name))
            return decode_card(*bytes);
    } catch (const std::runtime_error& error) {
        process.trace(error.what());
    }
    return std::nullopt;
}

void send_for_card(Worker& worker, Peer& peer, Time now, bool newest) {
    Connection& connection = peer.connection();
    if (connection.fetching_card || !connection.fetching.is_due(now)) return;
    connection.fetching_card = true;
    connection.fetching.note(now, worker.timeouts.ping, 8 * worker.timeouts.attempt);
    worker.process.control.offload({CallQueue::Kind::kCards}, [&worker, &peer, newest] {
        std::unique_lock hold(worker.lock);
        const bool wanted = !peer.lost && (!worker.closing || peer.open());
        hold.unlock();
        std::optional<Card> card = wanted ? fetch(worker.process, peer.name, newest) : std::nullopt;
        hold.lock();
        peer.connection().fetching_card = false;
        if (card) learn_card(worker, peer, std::move(*card), newest);
        worker.work.add_urgent(peer);
    });
}

// A port between the card's last and a late one has no addresses, and so no paths.
void apply_changed_ports(Worker& worker, Peer& peer) {
    Card card = peer.contact.card();
    for (auto& [index, port] : std::exchange(peer.attended->changed_ports, {})) {
        card.ports.resize(std::max<size_t>(card.ports.size(), index + 1));
        card.ports[index] = std::move(port);
    }
    worker.hosts.learn(peer.contact, std::move(card));
}

}  // namespace

bool has_card(Worker& worker, Peer& peer, Time now) {
    if (!peer.contact.has_card()) {
        send_for_card(worker, peer, now,
                      peer.previous_secret != 0 || peer.connection().fetching.times != 0);
    } else if (peer.attended && !peer.attended->changed_ports.empty()) {
        apply_changed_ports(worker, peer);
    }
    return peer.contact.has_card();
}

void look_for_new_card(Worker& worker, Peer& peer, Time now) {
    if (!peer.is_self) send_for_card(worker, peer, now, true);
}

void learn_card(Worker& worker, Peer& peer, Card card, bool newest) {
    // The card can be older than a secret that the peer itself has just told us.
    const bool may_be_newer = newest && !peer.connected() &&
                              (peer.contact.has_card() || !peer.open() ||
                               peer.connection().in_trouble_for > worker.timeouts.attempt);
    if (peer.contact.secret != 0 && card.secret != peer.contact.secret && !may_be_newer) return;
    if (recognise(worker, peer, card.secret) && !peer.contact.has_card())
        worker.hosts.learn(peer.contact, std::move(card));
}

bool recognise(Worker& worker, Peer& peer, uint64_t secret) {
    if (peer.contact.secret == 0) peer.contact.secret = secret;
    if (secret != peer.contact.secret && secret != peer.previous_secret && secret != 0 &&
        !peer.is_self && !peer.lost && !worker.closing) [[unlikely]]
        on_restart(worker, peer, secret);
    return secret == peer.contact.secret;
}

void announce_changed_ports(Worker& worker, Peer& peer) {
    const std::vector<CardPort>& published = worker.process.card.ports;
    const std::vector<CardPort>& ports = worker.hosts.own_card().ports;
    for (size_t index = 0; index < ports.size(); ++index) {
        if (!ports[index].addresses.empty() &&
            (index >= published.size() || ports[index] != published[index]))
            peer.notices.queue(Kind::kPort, encode_port(ports[index]), index);
    }
}

}  // namespace openib
