// One RC queue pair to a peer, with the accounts of its send queue and its receive credits.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "btl_openib/base/agenda.h"
#include "btl_openib/base/bytes.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/connect/device_queues.h"
#include "btl_openib/fabric/paths.h"

namespace openib {

// Sets only what a request on an RC queue pair can use; clearing all of it compiles to `rep stos`.
inline ibv_send_wr make_request(ibv_wr_opcode opcode, ibv_sge& segment) {
    ibv_send_wr request;
    request.next = nullptr;
    request.sg_list = &segment;
    request.num_sge = 1;
    request.opcode = opcode;
    request.send_flags = 0;
    request.imm_data = 0;
    request.wr.atomic = {};
    return request;
}

// What a carrier keeps for one link.
class CarrierState {
public:
    virtual ~CarrierState() = default;
    // A call on another thread still uses the queue pair.
    virtual bool busy() const = 0;
    virtual void disconnect() = 0;
    // Why that call failed, if it has.
    virtual std::optional<std::string> refusal() const = 0;
};

// What all links of an engine share.
struct LinkCommons {
    const QueuePairConfig& config;
    const MemoryBudget& budget;
    BufferPool& receive_pool;
    Agenda& agenda;
    Counters& counters;
    std::vector<Link*> by_slot;
    std::vector<uint32_t> free_slots;
};

class Link {
public:
    enum class State : uint8_t {
        kRequesting,  // we asked, and wait for the reply
        kGreeting,    // connected, and waiting for the peer's hello
        kReady,
        kFailing,   // to be put into error by the service thread
        kDraining,  // in error; its requests are being flushed
        kFencing,   // gone here; the peer must confirm the same
    };

    // A send's request id: these bits, the link's slot, and its count of requests in the top half.
    static constexpr uint64_t kSendBit = 1;
    static constexpr uint64_t kConfirmsBit = 2;
    static uint32_t slot_of(uint64_t request_id) { return static_cast<uint32_t>(request_id) >> 2; }
    static uint32_t number_of(uint64_t request_id) { return request_id >> 32; }

    // Send queue slots that data leaves free: for a control message, a read and the drain marker.
    static constexpr uint32_t kReservedSlots = 3;
    // Credits that data leaves unused: for a control message, and for returning credits.
    static constexpr uint16_t kReservedCredits = 2;

    // Creates the queue pair and posts its receives. Throws.
    Link(LinkCommons& commons, Chore& owner, Port& port, DeviceQueues& queues, const Path& path,
         uint64_t id, bool initiator);
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    ~Link();

    // Brings the queue pair to RTS, for carriers that leave this to us. Throws.
    void connect(uint32_t remote_qpn, uint32_t remote_psn);
    void enter_greeting();
    void enter_ready();

    // A cause that gives way to any that is found before the link is drained.
    static constexpr const char* kFlushed = "the connection broke (requests were flushed)";

    // Records the first cause, and leaves the rest to the service thread. A fatal fault is one that
    // another connection would meet too.
    void fail(std::string why, bool is_fatal = false);
    void start_draining(Time now);
    bool drained(Time now) const;
    // Destroys the queue pair; `in_haste` leaves that to another thread if it has been flushed. The
    // caller polls the adapter dry, then calls reclaim().
    void destroy_queue_pair(bool in_haste);
    void reclaim();

    bool ready() const { return state == State::kReady; }
    bool alive() const { return state <= State::kReady; }
    uint32_t free_slots() const { return depth_ - (posted - completed); }
    bool has_room() const { return ready() && free_slots() > kReservedSlots; }
    bool signalled_are_done() const { return reached(completed, signalled_); }
    uint64_t request_id() const { return kSendBit | slot_ << 2; }

    // Posts one request and signals it when asked or due. False if it was not taken: the link has
    // failed, or the caller should try again later.
    bool post(ibv_send_wr& request, bool signal);
    // Reads one word from the peer. Its completion proves that all before it has been placed.
    bool post_confirming_read();
    // Holds a registered buffer until the last request posted has completed.
    void hold_until_sent(Buffer* buffer);
    void on_send_completion(uint64_t request_id);
    void on_flushed_send(uint64_t request_id) {
        if (number_of(request_id) == posted) completed = posted;
    }
    void on_refused_post(int code);
    // How many requests may now be posted unsignalled, without a look at the accounts.
    uint32_t unsignalled_allowance() const;

    // Gives up the link if nothing has completed for `timeout`, and probes it to find out. While
    // we are `waiting` for the peer, it is probed even if all that was posted has arrived.
    void watch(Time now, Duration timeout, bool waiting);

    uint16_t credits() const { return static_cast<uint16_t>(granted_by_peer - sends); }
    bool owes_credits() const {
        return granted != advertised &&
               static_cast<uint16_t>(advertised - receives) <= receive_depth_ / 2;
    }
    // Takes back a buffer that a message arrived in.
    void repost(Buffer* buffer);

    // Hot fields first.
    ibv_qp* qp = nullptr;
    uint32_t posted = 0;
    uint32_t fast_until = 0;  // while `posted` is short of this, ring writes skip post()
    uint32_t completed = 0;
    uint32_t confirmed = 0;    // requests up to here are placed at the peer
    uint32_t confirmable = 0;  // requests up to here have a read behind them
    uint32_t max_inline = 0;
    State state = State::kRequesting;
    uint8_t device_index;

    // Running totals of sends; the first credit is for the hello.
    uint16_t sends = 0;
    uint16_t granted_by_peer = 1;
    uint16_t receives = 0;
    uint16_t granted = 0;
    uint16_t advertised = 1;
    uint32_t buffers_lent = 0;  // to deliveries in progress

    Chore& owner;
    Port& port;
    DeviceQueues& queues;
    Path path;
    const uint64_t id;
    const bool initiator;
    const uint32_t psn;
    uint8_t reads_in_flight;
    std::unique_ptr<CarrierState> carrier_state;

    // From the peer's hello.
    uint32_t remote_receive_payload = 0;
    uint32_t max_transfer = 0;
    uint8_t remote_device = 0;
    uint32_t remote_megabits = 0;
    uint64_t probe_address = 0;
    uint32_t probe_key = 0;
    const Buffer* probe_sink = nullptr;

    // Set-up and recovery.
    Time started = Clock::now();
    Time resend_at{};
    Time greeted_at{};
    Time failed_at{};
    uint32_t requests_sent = 0;
    bool hello_due = false;
    bool exposed = false;  // the peer could use this queue pair, and it still exists
    bool was_ready = false;
    bool fatal = false;
    bool owes_fenced = false;
    bool fenced_by_peer = false;
    bool last_receive_seen = false;
    std::string cause;  // empty for a link that was closed on purpose

private:
    void create_queue_pair();
    void post_receive(Buffer* buffer);
    void stop_counting();
    bool flushed() const;

    LinkCommons& commons_;
    QpHandle handle_;
    ibv_cq* cq_ = nullptr;
    uint32_t cq_entries_ = 0;
    uint32_t slot_ = 0;
    uint32_t depth_ = 0;
    uint32_t signal_interval_ = 0;
    uint32_t signalled_ = 0;
    uint16_t receive_depth_ = 0;
    uint16_t own_receives_posted_ = 0;
    bool in_error_ = false;
    std::vector<Buffer*> own_receives_;
    Queue<Buffer> held_;
    uint32_t completed_when_watched_ = 0;
    std::optional<Time> waiting_since_;
    Time drain_deadline_{};
};

}  // namespace openib
