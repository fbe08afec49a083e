#include "btl_openib/peers/reporter.h"

#include <fmt/format.h>

namespace openib {
namespace {

health::End end_of(ProcessName name, const Card* card, std::optional<size_t> port) {
    health::End end{name.job, name.rank};
    if (card) end.host = card->host;
    if (card && port && *port < card->ports.size()) end.port = card->ports[*port].name;
    return end;
}

}  // namespace

std::string Reporter::name_both_ends(const PeerRecord& peer, const Path* path) const {
    return health::name_both_ends(event_between(health::Kind::kLoss, peer, path));
}

void Reporter::trace(std::string_view what, const PeerRecord& peer, const Path* path) const {
    if (!process_.tracing()) return;
    process_.trace(fmt::format("{} {}{}", what, name_both_ends(peer, path),
                               path ? ": " + describe(*path) : ""));
}

health::Event Reporter::event_between(health::Kind kind, const PeerRecord& peer,
                                      const Path* path) const {
    const auto port = [&](uint8_t Path::*end) {
        return path ? std::optional<size_t>(path->*end) : std::nullopt;
    };
    const Contact& contact = peer.contact();
    return {kind, end_of(process_.name, &process_.hosts.own_card(), port(&Path::local_port)),
            end_of(peer.name(), contact.has_card() ? &contact.host_card() : nullptr,
                   port(&Path::remote_port))};
}

void Reporter::record(health::Event event) const {
    const Host& host = process_.host;
    if (host.on_event) host.on_event(std::move(event));
    if (host.after_event) process_.control.post(host.after_event);
}

void Reporter::record_link_event(health::Kind kind, const PeerRecord& peer, const Link& link,
                                 Time now) const {
    health::Event event = event_between(kind, peer, &link.path());
    const bool port_is_down = link.failure().cause == Cause::kFlushed &&
                              !process_.fabric.ports[link.path().local_port].active;
    event.cause = port_is_down ? Failure{Cause::kPortDown}.text() : link.failure().text();
    // Life is only sampled, so a link that failed between two samples was alive until then.
    const Time failed_at = link.state_since();
    const bool was_silent = link.silent_since() < failed_at - process_.timeouts.watch * 3 / 2;
    event.pause = now - (was_silent ? link.silent_since() : failed_at);
    record(std::move(event));
}

void Reporter::record_port_event(health::Kind kind, const Port& port, std::string cause,
                                 Duration pause) const {
    const ProcessName self = process_.name;
    record({kind,
            {self.job, self.rank, process_.card.host, port.card.name},
            std::nullopt,
            std::move(cause),
            pause});
}

}  // namespace openib
