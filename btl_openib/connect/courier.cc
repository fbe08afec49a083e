#include "btl_openib/connect/courier.h"

#include <algorithm>

namespace openib {

using namespace std::chrono_literals;
using Step = Handshake::Step;

Courier::Courier(Domain& domain, const std::vector<Port>& ports, Directory& directory,
                 uint64_t secret, LinkOwner& owner,
                 std::function<void(const Handshake&)> on_message)
    : domain_(domain), ports_(ports), self_(directory.self()), secret_(secret), owner_(owner) {
    const CarrierConfig& config = domain.config.carriers;
    const bool answers_roll_calls = domain.config.wait_for_stopped && config.has_name_service;
    if (config.name_service_priority != 0 || answers_roll_calls)
        name_service_.emplace(directory, domain.control, secret, std::move(on_message));
    // The first roll call comes a quarter of the way to the timeout.
    if (answers_roll_calls)
        listen_at_ = Clock::now() + std::min<Duration>(domain.timeouts.reconnect / 8, 8s);
}

void Courier::listen_for(const Port& port) {
    const CarrierConfig& config = domain_.config.carriers;
    if (config.name_service_priority == 0 || port.device->iwarp) return;
    const bool first_choice =
        !port.card.has_own_carrier() ||
        config.name_service_priority > std::max(config.datagram_priority, config.rdmacm_priority);
    // As a fallback it is not needed sooner, and short jobs never pay for the look-up.
    listen_at_ =
        std::min(listen_at_, Clock::now() + (first_choice ? 0s : domain_.timeouts.attempt));
}

Time Courier::tick(Time now) {
    if (now >= listen_at_) {
        listen_at_ = kNever;
        name_service_->listen();
    }
    return listen_at_;
}

void Courier::close() {
    closed_ = true;
    listen_at_ = kNever;
    if (name_service_) name_service_->close();
}

std::optional<Path> Courier::path_back(const Handshake& message, CarrierKind carrier) const {
    if (message.secret != secret_ || message.to != self_ || message.to_port >= ports_.size())
        return std::nullopt;
    const Port& port = ports_[message.to_port];
    Path path;
    path.local_port = message.to_port;
    path.remote_port = message.from_port;
    path.kind = message.kind;
    path.local_gid = message.to_gid;
    path.remote_gid = message.from_gid;
    path.remote_lid = message.lid;
    path.pkey = message.pkey;
    path.mtu = std::min(message.mtu, port.card.mtu);
    path.global = message.global != 0;
    path.remote_datagram_qpn = message.datagram_qpn;
    path.carrier = carrier;
    // The name service also reaches a process whose address has changed.
    if (carrier == CarrierKind::kNameService && !port.gid_index(path.local_gid, path.kind)) {
        const auto present = std::ranges::find(port.card.addresses, path.kind, &PortAddress::kind);
        if (present != port.card.addresses.end()) path.local_gid = present->gid;
    }
    return path;
}

Handshake Courier::compose(Step step, ProcessName to, uint64_t secret, const Path& path,
                           uint64_t id) const {
    const CardPort& port = ports_[path.local_port].card;
    return {.step = step,
            .kind = path.kind,
            .from = self_,
            .to = to,
            .secret = secret,
            .reply_secret = secret_,
            .link_id = id,
            .from_port = path.local_port,
            .to_port = path.remote_port,
            .mtu = path.mtu,
            .reads_in_flight = 1,
            .pkey = path.pkey,
            .global = path.global,
            .from_gid = path.local_gid,
            .to_gid = path.remote_gid,
            .datagram_qpn = port.datagram_qpn,
            .lid = port.lid};
}

// librdmacm has rejections and disconnections of its own.
void Courier::send(const Handshake& message, const Path& path) {
    if (path.carrier == CarrierKind::kDatagram) owner_.send_datagram(path, bytes_of(message));
    if (path.carrier == CarrierKind::kNameService && name_service_) name_service_->send(message);
}

void Courier::answer(const Handshake& message, const Path& path, Step step) {
    send(compose(step, message.from, message.reply_secret, path, message.link_id), path);
}

void Courier::tell(Step step, ProcessName peer, uint64_t secret, const Path& path, uint64_t id,
                   uint32_t received) {
    domain_.control.post([=, this] {
        Handshake message = compose(step, peer, secret, path, id);
        message.psn = received;
        send(message, path);
    });
}

void Courier::call_roll(ProcessName peer, uint64_t secret) {
    domain_.control.post([=, this] {
        if (closed_) return;
        const Path path = name_service_path();
        send(compose(Step::kRollCall, peer, secret, path, 0), path);
        send(compose(Step::kPresent, self_, secret_, path, peer.key()), path);
    });
}

bool Courier::relay(const Handshake& message, const Path& path) {
    const Step step = message.step;
    if (step == Step::kGoodbye || step >= Step::kHeartbeat) owner_.on_liveness(message, path);
    if (step == Step::kGoodbye) owner_.on_goodbye(message.from, message.reply_secret, message.psn);
    if (step == Step::kRollCall) answer(message, path, Step::kPresent);
    if (step == Step::kPresent) {
        const bool is_echo = message.from == self_;
        owner_.on_present(is_echo ? ProcessName::from_key(message.link_id) : message.from, is_echo);
    }
    return step >= Step::kRollCall;
}

}  // namespace openib
