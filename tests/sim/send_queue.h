// A queue pair's requests, from their posting to their completion: pacing, retries and faults.
#pragma once

#include <boost/container/small_vector.hpp>
#include <span>

#include "tests/sim/adapter.h"

namespace openib::sim {

struct AddressHandle : ibv_ah {
    std::shared_ptr<const ibv_ah_attr> address;
};

// A whole request, as its target sees it.
struct Packet {
    enum class Part : uint8_t {
        kAroundGap,  // all but the gap, which may be empty
        kGap,        // what was left out before
        kCutOff,     // all but the gap, which never comes
    };

    bool fetches() const { return opcode != IBV_WR_SEND && opcode != IBV_WR_RDMA_WRITE; }

    const softhca::Port* source = nullptr;
    ibv_ah_attr address{};
    ibv_qp_type type = IBV_QPT_RC;
    ibv_wr_opcode opcode = IBV_WR_SEND;
    bool solicited = false;
    uint16_t pkey = 0;
    uint32_t qkey = 0;
    uint32_t source_qp = 0;
    uint32_t target_qp = 0;
    uint32_t first_psn = 0;  // of the connection
    uint32_t number = 0;     // of the request, in the connection
    uint32_t remote_key = 0;
    uint64_t remote_address = 0;
    uint64_t compare_or_add = 0;
    uint64_t swap = 0;
    std::span<std::byte> bytes;  // for a read or an atomic, where the answer goes
    Part part = Part::kAroundGap;
    size_t gap_begin = 0;
    size_t gap_end = 0;
};

struct Answer {
    ibv_wc_status status = IBV_WC_SUCCESS;  // the error that repeating this answer would end in
    uint8_t rnr_timer = 0;
    Time arrival{};  // at the requester, after a success
};

class SendQueue {
public:
    SendQueue(QueuePair& owner, const ibv_qp_init_attr& creation);

    // Gives 0 or an errno value.
    int post(const ibv_send_wr& posted);
    void free_slots(uint32_t count) { slots_in_use_ -= count; }
    void wake() { alarm_.set(now()); }
    void flush();
    void reset();

private:
    struct Request {
        uint64_t id = 0;
        Packet packet;
        uint32_t size = 0;
        boost::container::small_vector<ibv_sge, 1> pieces;  // none if it is inline
        std::vector<std::byte> copy;
        std::weak_ptr<const ibv_ah_attr> datagram_address;
        Time due{};  // of the next attempt; once it is delivered, of the acknowledgement
        bool is_signalled = false;
        bool has_started = false;
        bool is_doomed = false;  // no attempt will be answered
        uint8_t retries = 0;
        uint8_t rnr_retries = 0;
    };

    void advance();
    bool may_attempt_next() const;
    bool find_bytes(Request& request) const;
    void attempt(Request& request);
    void send_datagram(Request& request);
    void inject(const softhca::Fault& fault, Request& request);
    void leave_gap(Request& request);
    void on_answer(Request& request, Answer answer);
    void retire_oldest();
    void end_with(ibv_wc_status status);
    void complete_oldest(ibv_wc_status status);

    QueuePair& owner_;
    const ibv_qp_cap capacity_;
    const bool signals_all_;
    std::deque<Request> requests_;
    size_t delivered_ = 0;  // the oldest ones, which await their acknowledgements
    unsigned open_gaps_ = 0;
    bool writes_may_pass_ = false;  // the newest of those gaps
    uint32_t next_number_ = 0;
    uint32_t slots_in_use_ = 0;
    uint32_t unsignalled_ = 0;  // ended since the last completion
    Alarm alarm_{[this] { advance(); }};
};

}  // namespace openib::sim
