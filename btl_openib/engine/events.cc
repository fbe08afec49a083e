#include "btl_openib/engine/events.h"

namespace openib {
namespace {

health::End end_of(ProcessName name, const Card* card, std::optional<size_t> port) {
    health::End end{name.job, name.rank};
    if (card) end.host = card->host;
    if (card && port && *port < card->ports.size()) end.port = card->ports[*port].name;
    return end;
}

std::string cause_of_failure(const Worker& worker, const Link& link) {
    const bool port_is_down =
        link.failure().cause == Cause::kFlushed && !worker.ports[link.path().local_port].active;
    return port_is_down ? Failure{Cause::kPortDown}.text() : link.failure().text();
}

// Life is only sampled, so a link that failed between two samples was alive until then.
Time last_sign_of_life(const Worker& worker, const Link& link) {
    const Time failed_at = link.state_since();
    const bool was_silent = link.silent_since() < failed_at - worker.timeouts.watch * 3 / 2;
    return was_silent ? link.silent_since() : failed_at;
}

}  // namespace

health::Event event_between(const Worker& worker, health::Kind kind, const Peer& peer,
                            const Path* path) {
    const auto port = [&](uint8_t Path::*end) {
        return path ? std::optional<size_t>(path->*end) : std::nullopt;
    };
    return {kind, end_of(worker.process.name, &worker.hosts.own_card(), port(&Path::local_port)),
            end_of(peer.name, peer.contact.has_card() ? &peer.contact.host_card() : nullptr,
                   port(&Path::remote_port))};
}

void record(const Worker& worker, health::Event event) {
    const Host& host = worker.process.host;
    if (host.on_event) host.on_event(std::move(event));
    if (host.after_event) worker.process.control.post(host.after_event);
}

void record_outage(const Worker& worker, const Peer& peer, const Link& link, Time now) {
    health::Event event = event_between(worker, health::Kind::kOutage, peer, &link.path());
    event.cause = cause_of_failure(worker, link);
    event.pause = now - last_sign_of_life(worker, link);
    record(worker, std::move(event));
}

void record_recovery(const Worker& worker, const Peer& peer, const Link& link, Time now) {
    health::Event event = event_between(worker, health::Kind::kRecovery, peer, &link.path());
    event.cause = cause_of_failure(worker, link);
    event.pause = now - last_sign_of_life(worker, link);
    record(worker, std::move(event));
}

void record_port_event(const Worker& worker, health::Kind kind, const Port& port, std::string cause,
                       Duration pause) {
    const ProcessName self = worker.process.name;
    record(worker, {kind,
                    {self.job, self.rank, worker.process.card.host, port.card.name},
                    std::nullopt,
                    std::move(cause),
                    pause});
}

}  // namespace openib
