#include "btl_openib/fabric/remote_hosts.h"
#include <utility>

namespace openib {
namespace {

// A card is published once. If we have left every partition on it, the peer has probably moved too.
std::vector<Path> likely_paths(const Card& ours, Card theirs, const FabricConfig& config) {
    std::vector<Path> paths = candidate_paths(ours, theirs, config);
    for (size_t port = 0; paths.empty() && port < ours.ports.size(); ++port) {
        for (CardPort& remote : theirs.ports) remote.pkeys = ours.ports[port].pkeys;
        paths = candidate_paths(ours, theirs, config);
    }
    return paths;
}

}  // namespace

Card Contact::card() const {
    Card card = host_->card;
    card.secret = secret;
    const uint32_t* number = numbers();
    for (CardPort& port : card.ports) port.datagram_qpn = *number++;
    for (CardPort& port : card.ports) {
        for (PortAddress& address : port.addresses) {
            if (address.listening_port != 0) address.listening_port = *number++;
        }
    }
    return card;
}

status::Entries Contact::status() {
    const auto host = status::kRow<Contact> / &Contact::host_;
    return {text("host", host / &RemoteHost::name),
            table("ports", each(host / &RemoteHost::port_names),
                  {text("name", status::kRow<const char*>)})};
}

void RemoteHosts::set_own_card(Card card) {
    own_card_ = std::move(card);
    ++version_;
}

void RemoteHosts::learn(Contact& contact, Card card) {
    contact.secret = std::exchange(card.secret, 0);
    std::vector<uint32_t> numbers;
    for (CardPort& port : card.ports)
        numbers.push_back(std::exchange(port.datagram_qpn, port.datagram_qpn != 0));
    for (CardPort& port : card.ports) {
        for (PortAddress& address : port.addresses) {
            if (address.listening_port != 0)
                numbers.push_back(std::exchange(address.listening_port, 1));
        }
    }
    const bool are_few = numbers.size() <= contact.few_numbers_.size();
    contact.many_numbers_ = are_few ? nullptr : std::make_unique<uint32_t[]>(numbers.size());
    std::ranges::copy(numbers, are_few ? contact.few_numbers_.data() : contact.many_numbers_.get());
    const auto [place, is_new] = hosts_.try_emplace(encode_card(card));
    RemoteHost& host = *(contact.host_ = &place->second);
    if (!is_new) return;
    host.card = std::move(card);
    host.name = host.card.host.c_str();
    for (const CardPort& port : host.card.ports) host.port_names.push_back(port.name.c_str());
}

const std::vector<Candidate>& RemoteHosts::candidates(const Contact& contact) {
    RemoteHost& host = *contact.host_;
    if (std::exchange(host.planned_for, version_) == version_) return host.candidates;
    host.candidates.clear();
    for (const Path& path : likely_paths(own_card_, host.card, config_)) {
        const bool fallback = std::ranges::any_of(host.candidates, [&](const Candidate& better) {
            return same_addresses(better.path, path);
        });
        const uint32_t megabits = std::min(own_card_.ports[path.local_port].megabits,
                                           host.card.ports[path.remote_port].megabits);
        host.candidates.push_back({path, &health(path), megabits, fallback});
    }
    return host.candidates;
}

bool RemoteHosts::can_reach(const Contact& contact, const Card& published) {
    RemoteHost& host = *contact.host_;
    host.reachable = host.reachable || !candidate_paths(published, host.card, config_).empty();
    return host.reachable;
}

// Not by LID: a handshake can bring a newer one than the card's, and it is still the same path.
PathHealth& RemoteHosts::health(const Path& path) {
    return health_[{path.local_port, path.carrier, path.kind, path.remote_gid}];
}

bool RemoteHosts::failed_elsewhere(const Contact& contact, const Path& path) const {
    const auto found =
        has_worked_.find({path.local_port, contact.host_card().ports[path.remote_port].name});
    return found != has_worked_.end() && !found->second;
}

void RemoteHosts::note_verdict(const Contact& contact, const Path& path, bool works, Time now) {
    PathHealth& own = health(path);
    works ? own.note_life(now) : own.note_failure(now);
    if (!contact.has_card() || path.remote_port >= contact.host_card().ports.size()) return;
    bool& has_worked =
        has_worked_[{path.local_port, contact.host_card().ports[path.remote_port].name}];
    has_worked = has_worked || works;
}

}  // namespace openib
