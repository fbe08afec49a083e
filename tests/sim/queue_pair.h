// RC and UD queue pairs: their states, and what they do with a packet that arrives.
#pragma once

#include "tests/sim/queues.h"
#include "tests/sim/send_queue.h"

namespace openib::sim {

class QueuePair : public ibv_qp {
public:
    // Throws softhca::Failure, as does modify().
    QueuePair(ibv_pd* domain, const ibv_qp_init_attr& creation);
    ~QueuePair();

    static QueuePair& of(ibv_qp* qp) { return *static_cast<QueuePair*>(qp); }
    static QueuePair* find(uint32_t number);

    Context& owner() const { return Context::of(context); }
    Adapter& adapter() const { return *owner().adapter; }
    const softhca::Port& port() const { return adapter().port(attributes_.port_num); }
    const ibv_qp_attr& attributes() const { return attributes_; }

    void modify(const ibv_qp_attr& wanted, int fields);
    // On iWARP the connection manager does this. The end that accepts may not speak first.
    void start_stream(const ibv_qp_attr& connected, bool has_accepted);
    bool must_listen_first() const { return must_listen_first_; }
    // Flushes its queues.
    void enter_error(std::optional<ibv_event_type> event = std::nullopt);

    int post_sends(ibv_send_wr* request, ibv_send_wr** refused);
    int post_receives(ibv_recv_wr* request, ibv_recv_wr** refused);
    void free_send_slots(uint32_t count) { sends_.free_slots(count); }

    // Hands the packet to the queue pair that it names, if it gets there.
    static Answer deliver(const Packet& packet);

private:
    bool takes_posts() const;
    void apply(const ibv_qp_attr& wanted, int fields);
    void reset();
    void flush_receives();
    void end_stream();
    void raise(ibv_event_type event);

    bool hears(const Packet& packet) const;
    Answer take_send(const Packet& packet);
    Answer take_write(const Packet& packet);
    Answer take_fetch(const Packet& packet);
    Answer refuse(ibv_wc_status status);
    std::byte* target_of(const Packet& packet, unsigned access) const;

    ibv_qp_attr attributes_{};
    uint32_t received_ = 0;  // requests, since it was connected
    bool must_listen_first_ = false;
    ReceiveQueue own_receives_;
    SendQueue sends_;
};

}  // namespace openib::sim
