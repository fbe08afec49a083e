// The least that a verbs test needs, on any device. Failures to set up throw.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace verbs_test {

using namespace std::chrono_literals;
using Bytes = std::vector<uint8_t>;

inline constexpr int kAllRights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr uint32_t kQkey = 0x1234;

// Throws, with errno's text, unless `ok`.
void must(bool ok, const char* what);
// Whether `condition` came true in time.
bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit = 10s);
bool is_readable(int fd, std::chrono::milliseconds limit);
Bytes pattern(size_t size, unsigned seed);

struct Destroy {
    void operator()(ibv_context* context) const { EXPECT_EQ(ibv_close_device(context), 0); }
    void operator()(ibv_pd* pd) const { EXPECT_EQ(ibv_dealloc_pd(pd), 0); }
    void operator()(ibv_mr* mr) const { EXPECT_EQ(ibv_dereg_mr(mr), 0); }
    void operator()(ibv_cq* cq) const { EXPECT_EQ(ibv_destroy_cq(cq), 0); }
    void operator()(ibv_qp* qp) const { EXPECT_EQ(ibv_destroy_qp(qp), 0); }
    void operator()(ibv_srq* srq) const { EXPECT_EQ(ibv_destroy_srq(srq), 0); }
    void operator()(ibv_ah* ah) const { EXPECT_EQ(ibv_destroy_ah(ah), 0); }
    void operator()(ibv_comp_channel* channel) const {
        EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
    }
};
template <class T>
using Owned = std::unique_ptr<T, Destroy>;

// Null, with errno set, if it cannot be opened.
Owned<ibv_context> open_device(int index = 0);

struct Remote {
    uint64_t address = 0;
    uint32_t key = 0;
};

// Plain data, so that it can go through a pipe.
struct Address {
    uint32_t qp_number = 0;
    uint16_t lid = 0;
    ibv_gid gid{};
    Remote memory;
};

struct Options {
    int device = 0;
    uint8_t port = 1;
    int gid_index = -1;  // the last IPv4 one, or else 0
    uint16_t pkey_index = 0;
    ibv_qp_type type = IBV_QPT_RC;
    bool srq = false;
    int cq_entries = 256;
    uint32_t depth = 32;
    int region_rights = kAllRights;
    int qp_rights = kAllRights;
    ibv_mtu mtu = IBV_MTU_1024;
    uint32_t send_psn = 0xfffff0;
    uint32_t receive_psn = 0xfffff0;
    uint8_t timeout = 14;
    uint8_t retries = 7;
    uint8_t rnr_retries = 7;
};

// One end of a conversation: a context, a buffer, and one queue pair with one completion queue.
class Host {
public:
    static constexpr size_t kMemory = size_t{256} << 10U;

    explicit Host(const Options& chosen = {});

    [[nodiscard]] Address address() const;
    [[nodiscard]] ibv_ah_attr route_to(const Address& peer) const;
    [[nodiscard]] ibv_qp_init_attr qp_settings() const;
    // From reset to ready-to-send. A datagram queue pair ignores the peer.
    void connect(const Address& peer);
    void move_to(ibv_qp_state target);
    ibv_qp_state state();

    ibv_sge range(size_t offset, size_t length);
    [[nodiscard]] Remote remote(size_t offset = 0) const;
    void fill(size_t offset, const Bytes& bytes);
    [[nodiscard]] Bytes bytes(size_t offset, size_t length) const;

    int receive(std::vector<ibv_sge> entries, uint64_t id = 0);
    int post(ibv_wr_opcode opcode, std::vector<ibv_sge> entries, Remote target = {},
             const std::function<void(ibv_send_wr&)>& adjust = {});
    // Posts, and gives the status of the next completion.
    ibv_wc_status run(ibv_wr_opcode opcode, std::vector<ibv_sge> entries, Remote target = {},
                      const std::function<void(ibv_send_wr&)>& adjust = {});
    std::optional<ibv_wc> poll(std::chrono::milliseconds limit);
    ibv_wc completion();
    // Acknowledged already.
    ibv_async_event async_event();

    Options options;
    Bytes memory;
    Owned<ibv_context> context;
    Owned<ibv_pd> pd;
    Owned<ibv_mr> mr;
    Owned<ibv_comp_channel> channel;
    Owned<ibv_cq> cq;
    Owned<ibv_srq> srq;
    Owned<ibv_qp> qp;
};

struct Pair {
    explicit Pair(const Options& both = {}) : Pair(both, both) {}
    Pair(const Options& first, const Options& second);
    Host a;
    Host b;
};

// Gives up on a silent peer after some tens of milliseconds.
inline constexpr Options kImpatient{.timeout = 11, .retries = 1};

// libibverbs promises an order only on x86.
#if defined(__x86_64__) || defined(__i386__)
inline constexpr bool kCanPromiseOrder = true;
#else
inline constexpr bool kCanPromiseOrder = false;
#endif
inline bool promises_order(const Host& host) {
    return ibv_query_qp_data_in_order(host.qp.get(), IBV_WR_RDMA_WRITE, 0) == 1;
}

// Sends one checked message from `a` to `b`, and gives the sender's status.
ibv_wc_status send_checked(Pair& pair, size_t size = 64);

}  // namespace verbs_test
