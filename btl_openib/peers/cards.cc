#include "btl_openib/peers/cards.h"

namespace openib {
namespace {

std::optional<Card> look_up(const Process& process, ProcessName name, bool newest) {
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

}  // namespace

void Cards::fetch(PeerRecord& peer, Time now, bool newest) {
    Process& process = peers_.process;
    LookUp& state = all_[peer];
    if (state.fetching || !state.pace.is_due(now)) return;
    state.fetching = true;
    state.pace.note(now, process.timeouts.ping, 8 * process.timeouts.attempt);
    process.control.offload({CallQueue::Kind::kCards}, [this, &peer, name = peer.name(), newest] {
        std::unique_lock hold(peers_.worker.domain().lock);
        const bool wanted = !peer.lost() && (!peers_.closing() || peer.open());
        hold.unlock();
        std::optional<Card> card = wanted ? look_up(peers_.process, name, newest) : std::nullopt;
        hold.lock();
        all_[peer].fetching = false;
        if (card) learn(peer, std::move(*card), newest);
        peers_.look_now(peer);
    });
}

bool Cards::obtain(PeerRecord& peer, Time now) {
    Contact& contact = peer.contact();
    if (!contact.has_card()) {
        fetch(peer, now, peer.previous_secret() != 0 || all_.of(peer).pace.times != 0);
    } else if (!all_.of(peer).changed_ports.empty()) {
        // A port between the card's last and a late one has no addresses, and so no paths.
        Card card = contact.card();
        for (auto& [index, port] : std::exchange(all_[peer].changed_ports, {})) {
            card.ports.resize(std::max<size_t>(card.ports.size(), index + 1));
            card.ports[index] = std::move(port);
        }
        peers_.process.hosts.learn(contact, std::move(card));
    }
    return contact.has_card();
}

void Cards::look_for_new_card(PeerRecord& peer, Time now) {
    if (!peer.is_self) fetch(peer, now, true);
}

void Cards::learn(PeerRecord& peer, Card card, bool newest) {
    Contact& contact = peer.contact();
    // The card can be older than a secret that the peer itself has just told us.
    const bool may_be_newer = newest && !peer.connected() &&
                              (contact.has_card() || !peer.open() ||
                               trouble_.time_in(peer) > peers_.process.timeouts.attempt);
    if (contact.secret != 0 && card.secret != contact.secret && !may_be_newer) return;
    if (recognise(peer, card.secret) && !contact.has_card())
        peers_.process.hosts.learn(contact, std::move(card));
}

bool Cards::recognise(PeerRecord& peer, uint64_t secret) {
    Contact& contact = peer.contact();
    if (contact.secret == 0) contact.secret = secret;
    if (secret != contact.secret && secret != peer.previous_secret() && secret != 0 &&
        !peer.is_self && !peer.lost() && !peers_.closing())
        on_restart_(peer, secret);
    return secret == contact.secret;
}

void Cards::on_port_changed(const PeerRecord& peer, const event::PortChanged& change) {
    all_[peer].changed_ports[change.index] = change.port;
}

void Cards::announce_changed_ports(const PeerRecord& peer) const {
    const std::vector<CardPort>& published = peers_.process.card.ports;
    const std::vector<CardPort>& ports = peers_.process.hosts.own_card().ports;
    for (size_t index = 0; index < ports.size(); ++index) {
        if (!ports[index].addresses.empty() &&
            (index >= published.size() || ports[index] != published[index]))
            peer.channel.announce_port(index, ports[index]);
    }
}

void Cards::rest(const PeerRecord& peer) {
    const bool fetching = is_fetching(peer);
    all_.erase(peer);
    if (fetching) all_[peer].fetching = true;
}

}  // namespace openib
