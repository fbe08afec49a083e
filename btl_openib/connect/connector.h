// The handshake state machine. It runs on the control thread, leaves the adapter's commands to
// helper threads, and hands the data plane queue pairs that are connected.
#pragma once

#include "btl_openib/connect/courier.h"
#include "btl_openib/connect/exchange_table.h"

namespace openib {

class Connector {
public:
    // Opens the carriers; one that cannot be opened is not offered. Only the control thread may
    // change `ports` and `adapters`.
    Connector(Domain& domain, const std::vector<Port>& ports, const Adapters& adapters,
              Directory& directory, Log& log, uint64_t secret, LinkOwner& owner);

    // Any thread may call these, with or without the data lock.
    void start(ConnectOrder order);
    // Ends the handshake with this id, because its link is ready or is no longer wanted.
    void forget(uint64_t id, bool initiator);
    // Courier describes these three.
    void tell(Handshake::Step step, ProcessName peer, uint64_t secret, const Path& path,
              uint64_t id) {
        courier_.tell(step, peer, secret, path, id, 0);
    }
    void say_goodbye(ProcessName peer, uint64_t secret, const Path& path, uint64_t id,
                     uint32_t received) {
        courier_.tell(Handshake::Step::kGoodbye, peer, secret, path, id, received);
    }
    void call_roll(ProcessName peer, uint64_t secret) { courier_.call_roll(peer, secret); }
    void receive(const Handshake& message, CarrierKind carrier);
    // Requests that wait for a link slot.
    uint32_t waiting_requests() const { return waiting_requests_; }

    // These are for the control thread, or before it starts.
    void listen(Port& port);
    void close();

private:
    Time tick(Time now);
    uint32_t start_requests(ExchangeTable::Queue queue);
    bool admit(const ExchangeRef& exchange);
    void create(const ExchangeRef& exchange);
    void on_created(const ExchangeRef& exchange);
    void send_request(const ExchangeRef& exchange, Time now);
    void resend_at(const ExchangeRef& exchange, Time time);
    void connect(const ExchangeRef& exchange);
    void hand_over(const ExchangeRef& exchange);
    // Runs `call` among the port's commands and then, unless the exchange has ended, `then`.
    void command(const ExchangeRef& exchange, std::function<void()> call,
                 std::function<void()> then);
    void guarded(const ExchangeRef& exchange, const std::function<void()>& action);
    void fail(const ExchangeRef& exchange, const Failure& failure);
    void drop(const ExchangeRef& exchange);
    // Takes it out of the table and the agendas.
    void unfile(const ExchangeRef& exchange);
    void discard(Exchange& exchange);

    void on_message(const Handshake& message, CarrierKind carrier, std::shared_ptr<CmId> id = {});
    void on_request(const Handshake& request, const Path& path, std::shared_ptr<CmId> id);
    ExchangeRef new_request(const Handshake& request, bool through_rdmacm);
    void on_answer(const Handshake& answer, const Path& path);
    void on_cm_event(const RdmacmCarrier::Event& event);

    Handshake compose(Handshake::Step step, const Exchange& exchange) const;

    Domain& domain_;
    const std::vector<Port>& ports_;
    const Adapters& adapters_;
    const ProcessName self_;
    LinkOwner& owner_;
    std::optional<RdmacmCarrier> rdmacm_;
    Courier courier_;

    ExchangeTable exchanges_;
    Agenda resends_;   // of our requests
    Agenda expiries_;  // of queued requests that their senders no longer repeat
    Agenda asking_;  // our attempts that have started, each until its peer has been silent too long
    std::atomic<uint32_t> waiting_requests_{0};
};

}  // namespace openib
