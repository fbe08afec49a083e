// The handshake state machine. It runs on the control thread, leaves the adapter's commands to
// helper threads, and hands the data plane queue pairs that are connected.
#pragma once

#include "btl_openib/connect/courier.h"
#include "btl_openib/connect/rdmacm_carrier.h"

namespace openib {

class Connector {
public:
    // Opens the carriers; one that cannot be opened is not offered. Only the control thread may
    // change `ports` and `adapters`.
    Connector(LinkContext& context, const std::vector<Port>& ports, const Adapters& adapters,
              Directory& directory, Log& log, uint64_t secret, LinkOwner& owner);

    // Any thread may call these, with or without the data lock.
    void start(ConnectOrder order);
    // Ends the handshake with this id, because its link is ready or is no longer wanted.
    void forget(uint64_t id, bool initiator);
    // Sends a step that needs no queue pair, as far as the path's carrier can.
    void tell(Handshake::Step step, ProcessName peer, uint64_t secret, const Path& path,
              uint64_t id);
    // The same for a goodbye, which acknowledges the messages before the number `received`.
    void say_goodbye(ProcessName peer, uint64_t secret, const Path& path, uint64_t id,
                     uint32_t received);
    // Asks through the name service whether the peer runs, and sends ourselves an echo.
    void call_roll(ProcessName peer, uint64_t secret);
    void receive(const Handshake& message, CarrierKind carrier);
    // Requests that wait for a link slot.
    uint32_t waiting_requests() const { return waiting_requests_; }

    // These are for the control thread, or before it starts.
    void listen(Port& port);
    void close();

private:
    using Key = std::pair<uint64_t, bool>;  // the link's id, and whether we ask

    struct Exchange {
        enum class Stage : uint8_t { kQueued, kCreating, kAsking, kConnecting, kAccepted };

        Stage stage = Stage::kQueued;
        ProcessName peer;
        uint64_t secret = 0;
        LinkTerms terms;
        uint64_t attempt_id = 0;  // also after a crossing request has taken our attempt over
        bool optional = false;
        bool admitted = false;
        bool dropped = false;
        LinkSlot slot;
        std::shared_ptr<QueuePair> queue_pair;
        std::shared_ptr<CmId> cm_id;
        bool cm_is_connecting = false;
        Handshake heard;  // the peer's request or reply
        Handshake reply;
        Time heard_at{};
        Time asked_at{};
        Time resend_at{};
        unsigned requests_sent = 0;
    };
    using ExchangeRef = std::shared_ptr<Exchange>;

    Time tick(Time now);
    void start_queued(Time now);
    bool admit(const ExchangeRef& exchange);
    void create(const ExchangeRef& exchange);
    void on_created(const ExchangeRef& exchange);
    void send_request(Exchange& exchange, Time now);
    void connect(const ExchangeRef& exchange);
    void hand_over(const ExchangeRef& exchange);
    // Runs `call` among the port's commands and then, unless the exchange has ended, `then`.
    void command(const ExchangeRef& exchange, std::function<void()> call,
                 std::function<void()> then);
    void guarded(const ExchangeRef& exchange, const std::function<void()>& action);
    void fail(const ExchangeRef& exchange, const Failure& failure);
    void drop(const ExchangeRef& exchange);
    void discard(Exchange& exchange);

    void on_message(const Handshake& message, CarrierKind carrier, std::shared_ptr<CmId> id = {});
    void on_request(const Handshake& request, const Path& path, std::shared_ptr<CmId> id);
    ExchangeRef queue_request(const Handshake& request, bool through_rdmacm);
    void on_answer(const Handshake& answer, const Path& path);
    void on_cm_event(const RdmacmCarrier::Event& event);
    ExchangeRef find(Key key) const;
    ExchangeRef crossing_attempt(ProcessName peer, const Path& path) const;

    Handshake compose(Handshake::Step step, const Exchange& exchange) const;

    LinkContext& context_;
    const std::vector<Port>& ports_;
    const Adapters& adapters_;
    const ProcessName self_;
    LinkOwner& owner_;
    std::optional<RdmacmCarrier> rdmacm_;
    Courier courier_;
    bool closed_ = false;

    std::map<Key, ExchangeRef> exchanges_;
    std::list<ExchangeRef> queued_;               // oldest first
    std::array<unsigned, kMaxPorts> commands_{};  // under way or queued
    std::atomic<uint32_t> waiting_requests_{0};
};

}  // namespace openib
