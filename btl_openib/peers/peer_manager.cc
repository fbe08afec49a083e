#include "btl_openib/peers/peer_manager.h"

#include <fmt/format.h>

#include "btl_openib/base/error.h"

namespace openib {
namespace {

template <class... Cases>
struct Overloaded : Cases... {
    using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// Null if it has gone since the event. The two ends of the link to ourselves have one id.
Link* link_with_id(const PeerRecord& peer, uint64_t id, std::optional<bool> initiator = {}) {
    const auto found = std::ranges::find_if(peer.links(), [&](const auto& link) {
        return link->id() == id && initiator.value_or(link->initiator()) == link->initiator();
    });
    return found == peer.links().end() ? nullptr : found->get();
}

}  // namespace

PeerManager::PeerManager(WorkerControl& worker)
    : worker_(worker),
      process_(worker.domain().process),
      admission_({peers_, cards_, slots_, connector_, eviction_, attempts_, farewells_, closer_,
                  roll_call_, liveness_, heartbeats_},
                 [this] {
                     worker_.absorb();
                     handle_events(Clock::now());
                 }),
      connector_(worker.domain(), process_.fabric.ports, worker.adapters(), process_.host.directory,
                 process_.host.log, process_.card.secret, admission_) {
    for (Port& port : process_.fabric.ports) {
        if (!port.active) continue;
        worker_.open_port(port);
        connector_.listen(port);
        process_.card.ports.push_back(port.card);
    }
    process_.hosts.set_own_card(process_.card);
    process_.hosts.learn(peers_.named(process_.name).contact(), process_.card);
    worker_.on_own_card_changed();
    port_monitor_.emplace(peers_, reporter_, cards_, connector_);
}

// By the published card: a port that is down just now is no reason to refuse a peer for good.
void PeerManager::check_reachable(const PeerRecord& peer) const {
    const Contact& contact = peer.contact();
    if (!peer.links().empty() || !contact.has_card() ||
        process_.hosts.can_reach(contact, process_.card))
        return;
    throw Error(
        fmt::format("no path joins {}: {}", reporter_.name_both_ends(peer, nullptr),
                    explain_no_path(process_.card, contact.host_card(), process_.config.fabric)));
}

void PeerManager::handle_events(Time now) {
    for (std::vector<Event> events; !(events = worker_.take_events()).empty();) {
        for (const Event& event : events) handle(event, now);
    }
}

void PeerManager::handle(const Event& event, Time now) {
    if (const auto* handshake = std::get_if<Handshake>(&event.what))
        return connector_.receive(*handshake, CarrierKind::kDatagram);
    PeerRecord& peer = peers_.named(event.peer);
    const auto note_verdict = [&](const Path& path, bool works) {
        process_.hosts.note_verdict(peer.contact(), path, works, now);
    };
    const Overloaded cases{
        [&](const event::NeedsLink&) { connecting_.on_needs_link(peer, now); },
        [&](const event::Busy&) { connecting_.on_busy(peer, now); },
        [&](const event::Invited&) { connecting_.on_invited(peer, now); },
        [&](const event::LinkReady& ready) {
            if (!ready.initiator) connector_.forget(ready.link, false);
            const Link* link = link_with_id(peer, ready.link, ready.initiator);
            if (!link) return;
            connecting_.on_link_ready(peer, *link, now);
            recovery_.on_link_ready(peer);
            reporter_.trace("connected", peer, &link->path());
            peer.channel.post();
        },
        [&](const event::EvictionAsked& asked) {
            if (Link* link = link_with_id(peer, asked.link))
                eviction_.on_request(peer, *link, asked.urgent, now);
        },
        [&](const event::EvictionRejected& rejected) {
            if (Link* link = link_with_id(peer, rejected.link))
                eviction_.on_rejection(peer, *link, now);
        },
        [&](const event::RingWanted&) { ring_turnover_.on_ring_wanted(peer, now); },
        [&](const event::Goodbye& goodbye) { closer_.on_goodbye(peer, goodbye); },
        [&](const event::NewSecret& news) { cards_.recognise(peer, news.secret); },
        [&](const event::PortChanged& change) { cards_.on_port_changed(peer, change); },
        [&](const event::Heard& heard) { note_verdict(heard.path, true); },
        [&](const event::UsesDatagrams& use) {
            reporter_.trace("using datagrams between", peer, &use.path);
        },
        [&](const event::Pong& pong) {
            note_verdict(pong.path, true);
            rail_watch_.note_pong(peer);
            roll_call_.on_pong(peer, pong.is_closing);
            if (pong.silent && pong.silent != pong.path) note_verdict(*pong.silent, false);
            if (pong.silent) rail_watch_.suspect(peer, now);
            peers_.look_now(peer);
        },
        [&](const event::Broken& broken) { trouble_.lose(peer, broken.reason); },
        [](const Handshake&) {},
    };
    std::visit(cases, event.what);
}

bool PeerManager::serve(WorkItem& item, Time now, Time soon) {
    handle_events(now);
    WorkList::unlist(item);
    PeerRecord& peer = peers_.named(item.peer());
    peer.channel.set_watched(true);
    const bool moved = liveness_.has_moved(peer);
    if (worker_.domain().verbs_are_forbidden && peer.open() && !peers_.closing())
        trouble_.lose(peer, kChangedCredentials);

    Time due = recovery_.tear_down_links(peer, now);
    const Time next_look = liveness_.watch_links(peer, now);
    due = std::min(due, next_look);
    if (peer.open()) due = std::min(due, serve_open(peer, now, moved));
    if (peers_.closing() || !peer.open()) due = std::min(due, closer_.advance(peer, now));
    peer.channel.post();

    if (peer.channel.awaits_adapter()) due = std::min(due, soon);
    if (next_look == kNever) peer.channel.set_watched(false);
    const bool at_rest = come_to_rest(peer);
    peers_.look_at(peer, due);
    if (at_rest && due == kNever) peers_.forget_or_keep(peer, now);
    return moved;
}

Time PeerManager::serve_open(PeerRecord& peer, Time now, bool moved) {
    ChannelControl& channel = peer.channel;
    if (channel.lacks_way()) routes_.aim_datagrams(peer, now);
    const unsigned silences = channel.silences();
    Time due = channel.tend(now, moved);
    if (channel.silences() > silences) {
        const Path path = *channel.datagram_path();
        reporter_.trace("no acknowledgement, sending again between", peer, &path);
        if (channel.silences() >= kSuspiciousSilences && cards_.obtain(peer, now))
            routes_.ping_to_choose(peer);
    }
    if (!peer.links().empty()) {
        // Only its link tells a stopped process of another job from a dead one.
        const bool shows_life = heartbeats_.watches(peer) || farewells_.owes(peer.name());
        due = std::min(due, eviction_.serve(peer, now, shows_life));
    }
    if (liveness_.account_trouble(peer, now, moved))
        due = std::min(due, now + process_.timeouts.watch);
    return peer.open() ? std::min(due, connecting_.serve(peer, now)) : due;
}

// With no link and none on the way, nothing can write to its ring or take a notice.
bool PeerManager::come_to_rest(PeerRecord& peer) {
    if (!peer.links().empty() || !attempts_.of(peer).empty()) return false;
    const bool at_rest = !peer.has_work() && !trouble_.is_suspected(peer) &&
                         !cards_.is_fetching(peer) && !attempts_.waits_for_slot(peer) &&
                         !connecting_.is_invited(peer) && (peer.open() || peer.has_ended());
    worker_.clear_link_state(peer.name(), at_rest);
    if (at_rest) rest(peer);
    return at_rest;
}

void PeerManager::rest(const PeerRecord& peer) {
    const auto all = [&](auto&... machines) { (machines.rest(peer), ...); };
    all(trouble_, cards_, ring_turnover_, attempts_, extra_rails_, connecting_, recovery_, closer_,
        roll_call_, liveness_);
}

PeerManager::Outlook PeerManager::serve_all(Time now) {
    handle_events(now);
    slots_.recover_cap(now);
    connecting_.serve_line(now);
    const bool has_room = eviction_.make_room(now);
    recall_credits(now);
    const Time due =
        std::min({rail_watch_.serve(now), heartbeats_.serve(now), farewells_.serve(now)});
    handle_events(now);
    return {std::min(due, peers_.next_deadline()), !has_room};
}

// When the shared receives have all been lent, each link keeps its fair share of them.
void PeerManager::recall_credits(Time now) {
    if (now - credits_recalled_at_ < process_.timeouts.turnover) return;
    for (const auto& adapter : worker_.adapters()) {
        SharedReceives* shared = adapter ? adapter->shared_receives() : nullptr;
        if (!shared || !shared->take_scarcity()) continue;
        credits_recalled_at_ = now;
        const std::vector<Link*> links = adapter->links();
        for (Link* link : links)
            link->recall_credits(std::min<size_t>(
                kLeastReceives + shared->lendable() / links.size(), Credits::kLargestWindow));
    }
}

}  // namespace openib
