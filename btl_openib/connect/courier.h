// Addresses handshake messages, and sends them by datagram or through the name service. It also
// relays those that need no exchange: goodbyes, roll calls and heartbeats.
#pragma once

#include "btl_openib/connect/link_owner.h"
#include "btl_openib/connect/name_service_carrier.h"

namespace openib {

class Courier {
public:
    // `on_message` gets what comes through the name service.
    Courier(Domain& domain, const std::vector<Port>& ports, Directory& directory, uint64_t secret,
            LinkOwner& owner, std::function<void(const Handshake&)> on_message);

    // Any thread may call these two, and only the control thread the rest.
    // Sends a step that needs no queue pair, as far as the path's carrier can. A goodbye
    // acknowledges the messages before the number `received`.
    void tell(Handshake::Step step, ProcessName peer, uint64_t secret, const Path& path,
              uint64_t id, uint32_t received);
    // Asks through the name service whether the peer runs, and sends ourselves an echo.
    void call_roll(ProcessName peer, uint64_t secret);

    // Plans when to listen to the name service, by how much this port needs it.
    void listen_for(const Port& port);
    // Gives the time by which to call again.
    Time tick(Time now);
    void close();
    bool is_closed() const { return closed_; }

    // Nothing if the message is not for this process.
    std::optional<Path> path_back(const Handshake& message, CarrierKind carrier) const;

    Handshake compose(Handshake::Step step, ProcessName to, uint64_t secret, const Path& path,
                      uint64_t id) const;
    void send(const Handshake& message, const Path& path);
    void answer(const Handshake& message, const Path& path, Handshake::Step step);
    // Tells the owner what an arrival says of its sender's life. False if it is also for an
    // exchange.
    bool relay(const Handshake& message, const Path& path);

private:
    Domain& domain_;
    const std::vector<Port>& ports_;
    const ProcessName self_;
    const uint64_t secret_;
    LinkOwner& owner_;
    std::optional<NameServiceCarrier> name_service_;
    Time listen_at_ = kNever;
    bool closed_ = false;
};

}  // namespace openib
