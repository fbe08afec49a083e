// The initiator adapter's half of a queue pair: it runs requests in order, retries them, and
// completes them. Used under the context's mutex.
#pragma once

#include <deque>

#include "contrib/softhca/late_packet.h"

namespace softhca {

class QueuePair;

// Which earlier requests must have completed before a request starts.
enum class Order : uint8_t {
    kNone,
    kFenced,  // reads and atomics
    kStrong,  // all; only the ConnectX model asks for it
};

struct Request {
    uint64_t id = 0;
    bool signalled = false;
    Order order = Order::kNone;
    Message message;
    std::shared_ptr<const bool> lost_address;  // whether a datagram's handle has been destroyed
    std::vector<ibv_sge> entries;
    std::optional<std::vector<char>> copy;  // the payload, if it no longer comes from `entries`

    // What only the ConnectX model asks for.
    std::vector<char> head;                // goes before the bytes of `entries`
    void* landing = nullptr;               // takes what is fetched, in place of `entries`
    std::optional<ibv_wc_status> verdict;  // nothing is sent, and it ends so in its turn

    Time due{};  // of the next attempt or, once delivered, of the completion
    bool started = false;
    bool completed = false;      // ahead of its delivery, as iWARP may
    bool doomed = false;         // no attempt will be answered any more
    bool may_be_passed = false;  // it has a gap, in a region with relaxed ordering
    std::shared_ptr<LatePacket> late_packet;
    int retries = 0;
    int rnr_retries = 0;

    [[nodiscard]] Operation operation() const;
};

// Checks a work request as a provider does when it is posted, and throws what that would return.
Request make_request(QueuePair& qp, const ibv_send_wr& posted);

class SendQueue {
public:
    SendQueue(Context& context, QueuePair& qp) : context_(context), qp_(qp) {}

    void post(Request request);
    // Does all that is due, and books the rest with the context's clock.
    void run();
    void reset();
    void start_at(uint32_t psn) { psn_ = psn; }

private:
    void attempt(Request& request);
    void start(Request& request, const Pieces& local);
    void inject(const Fault& fault, Request& request, const Pieces& local);
    void send_datagram(Request& request, const Pieces& local);
    void deliver_later(const Message& message, const Pieces& local, Duration delay);
    void handle(Request& request, Reply reply);
    void finish(Request& request);
    void fail(ibv_wc_status status);
    void end_with(ibv_wc_status status);
    void complete(Request& request, ibv_wc_status status);
    void complete_early(Request& request);
    void retire_delivered(Time until);
    std::optional<Pieces> local_pieces(Request& request);
    bool land_next_write();
    [[nodiscard]] bool waits_for_late_packets(const Request& request) const;
    void pass_late_packets(const Request& request);
    ibv_wc_status receive_late_packet(Request& request);
    Time arrival(uint64_t bytes);
    void choose_gap(Message& message);
    [[nodiscard]] unsigned port() const;

    Context& context_;
    QueuePair& qp_;
    std::deque<Request> requests_;
    size_t delivered_ = 0;  // how many at the front only wait for their acknowledgement
    size_t late_ = 0;       // how many of those have a packet on its way
    std::vector<std::shared_ptr<LatePacket>> on_target_bus_;  // acknowledged, but not in memory
    uint32_t posted_ = 0;
    uint32_t uncovered_ = 0;  // finished requests that no completion accounts for yet
    uint32_t psn_ = 0;
    Time free_{};  // when the queue pair has sent all that it holds, if its rate is capped
};

}  // namespace softhca
