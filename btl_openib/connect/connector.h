// The handshake state machine: chooses routes, opens links on them and answers peers' requests.
// It runs on the service thread, under the engine's lock.
#pragma once

#include <functional>

#include "btl_openib/connect/connection.h"
#include "btl_openib/connect/datagram_carrier.h"
#include "btl_openib/connect/name_service_carrier.h"
#include "btl_openib/connect/rdmacm_carrier.h"
#include "btl_openib/fabric/fabric.h"

namespace openib {

class Connector : private HandshakeSink {
public:
    // Gives the connection to a process, or null if that process is not to be spoken to.
    using Lookup = std::function<Connection*(ProcessName)>;

    struct Source {
        int fd;
        std::function<void()> on_readable;
    };

    // Opens the carriers, and completes `card` with the ports and how to reach them.
    Connector(const Config& config, Fabric& fabric, std::deque<DeviceQueues>& queues,
              LinkCommons& commons, RegistrationCache& cache, Directory& directory, Card& card,
              Lookup lookup);

    std::vector<Source> sources();

    // Brings the routes up to date. The connection must have its card.
    void plan_routes(Connection& connection);
    void introduce(ProcessName process);

    // Resends and times out handshakes. True while one is under way.
    bool mind_attempts(Connection& connection, Time now);
    // Works towards `wanted` rails. True unless they are there, or nothing more can be tried now.
    bool seek(Connection& connection, size_t wanted, Time now);
    void note_success(Connection& connection, const Link& link);
    void note_failure(Connection& connection, const Link& link, Time now);
    // Blames the attempts under way, if nothing has failed yet.
    static void note_silence(Connection& connection);

    // After Port::refresh.
    void on_port_changed(Port& port);
    void start_listening(Duration running_for);
    // Call without the lock.
    void flush();

private:
    void on_message(const Handshake& message, CarrierKind carrier) override;
    Link* admit(const Handshake& request, CarrierKind carrier) override;
    Handshake reply_to(const Handshake& request, const Link& link) const override;

    void open_carriers(RegistrationCache& cache);
    void attempt(Connection& connection, Route& route, Time now);
    void send_request(Connection& connection, Link& link, Time now);
    void transmit(const Handshake& message, const Link& link, bool ring_first);
    Handshake handshake_for(const Link& link, ProcessName to, uint64_t secret) const;
    Connection* authenticate(const Handshake& message);
    void on_request(Connection& connection, const Handshake& request, CarrierKind carrier);
    void on_reply(Connection& connection, const Handshake& reply);
    Link& add_link(Connection& connection, const Path& path, uint64_t id, bool initiator);
    Route* next_route(Connection& connection, const std::vector<Link*>& rails, Time now);
    Duration lifetime_of_attempt(CarrierKind carrier) const;

    const Config& config_;
    Fabric& fabric_;
    std::deque<DeviceQueues>& queues_;
    LinkCommons& commons_;
    Card& card_;
    ProcessName self_;
    Lookup lookup_;
    uint32_t generation_ = 1;
    bool listening_ = false;
    std::vector<std::unique_ptr<DatagramCarrier>> datagrams_;  // by port; null where there is none
    std::optional<RdmacmCarrier> rdmacm_;
    std::optional<NameServiceCarrier> name_service_;
};

}  // namespace openib
