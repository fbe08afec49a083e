#include "tests/verbs/rig.h"

#include <netinet/in.h>
#include <poll.h>

#include <algorithm>
#include <random>
#include <system_error>
#include <thread>

namespace verbs_test {

void must(bool ok, const char* what) {
    if (!ok) throw std::system_error(errno, std::generic_category(), what);
}

bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds limit) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!condition()) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        std::this_thread::sleep_for(20us);
    }
    return true;
}

bool is_readable(int fd, std::chrono::milliseconds limit) {
    pollfd waited{fd, POLLIN, 0};
    return ::poll(&waited, 1, static_cast<int>(limit.count())) == 1;
}

Bytes pattern(size_t size, unsigned seed) {
    Bytes bytes(size);
    std::minstd_rand random(seed + 1);
    for (uint8_t& byte : bytes) byte = random() % 255 + 1;
    return bytes;
}

Owned<ibv_context> open_device(int index) {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                    ibv_free_device_list);
    must(index < count, "there is no such verbs device");
    return Owned<ibv_context>(ibv_open_device(list.get()[index]));
}

Host::Host(const Options& chosen)
    : options(chosen), memory(kMemory), context(open_device(chosen.device)) {
    must(context != nullptr, "ibv_open_device");
    if (options.gid_index < 0) {
        options.gid_index = 0;
        ibv_gid gid{};
        for (int i = 0; i < 16 && ibv_query_gid(context.get(), options.port, i, &gid) == 0; ++i) {
            if (gid.global.subnet_prefix == 0 && gid.raw[10] == 0xff) options.gid_index = i;
        }
    }
    pd.reset(ibv_alloc_pd(context.get()));
    must(pd != nullptr, "ibv_alloc_pd");
    mr.reset(ibv_reg_mr(pd.get(), memory.data(), memory.size(), options.region_rights));
    channel.reset(ibv_create_comp_channel(context.get()));
    cq.reset(ibv_create_cq(context.get(), options.cq_entries, this, channel.get(), 0));
    must(mr && channel && cq, "making a region and a completion queue");
    if (options.srq) {
        ibv_srq_init_attr init{nullptr, {options.depth, 3, 0}};
        srq.reset(ibv_create_srq(pd.get(), &init));
        must(srq != nullptr, "ibv_create_srq");
    }
    ibv_qp_init_attr init = qp_settings();
    qp.reset(ibv_create_qp(pd.get(), &init));
    must(qp != nullptr, "ibv_create_qp");
}

ibv_qp_init_attr Host::qp_settings() const {
    return {nullptr,      cq.get(), cq.get(), srq.get(), {options.depth, options.depth, 3, 3, 48},
            options.type, 0};
}

Address Host::address() const {
    ibv_port_attr port{};
    Address ours{.qp_number = qp->qp_num, .memory = remote()};
    must(ibv_query_port(context.get(), options.port, &port) == 0 &&
             ibv_query_gid(context.get(), options.port, options.gid_index, &ours.gid) == 0,
         "querying the port");
    ours.lid = port.lid;
    return ours;
}

ibv_ah_attr Host::route_to(const Address& peer) const {
    ibv_ah_attr route{};
    route.dlid = peer.lid;
    route.port_num = options.port;
    route.is_global = peer.lid == 0 ? 1 : 0;
    route.grh = {peer.gid, 0, static_cast<uint8_t>(options.gid_index), 64, 0};
    return route;
}

void Host::connect(const Address& peer) {
    ibv_qp_attr attr{};
    attr.port_num = options.port;
    attr.pkey_index = options.pkey_index;
    attr.qkey = kQkey;
    attr.qp_access_flags = options.qp_rights;
    attr.ah_attr = route_to(peer);
    attr.path_mtu = options.mtu;
    attr.dest_qp_num = peer.qp_number;
    attr.sq_psn = options.send_psn;
    attr.rq_psn = options.receive_psn;
    attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
    attr.min_rnr_timer = 12;
    attr.timeout = options.timeout;
    attr.retry_cnt = options.retries;
    attr.rnr_retry = options.rnr_retries;
    const auto step = [&](ibv_qp_state target, int rc_mask, int ud_mask) {
        attr.qp_state = target;
        const int mask = IBV_QP_STATE | (options.type == IBV_QPT_RC ? rc_mask : ud_mask);
        must(ibv_modify_qp(qp.get(), &attr, mask) == 0, "ibv_modify_qp");
    };
    constexpr int kPlace = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    step(IBV_QPS_INIT, kPlace | IBV_QP_ACCESS_FLAGS, kPlace | IBV_QP_QKEY);
    step(IBV_QPS_RTR,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         0);
    step(IBV_QPS_RTS,
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
             IBV_QP_MAX_QP_RD_ATOMIC,
         IBV_QP_SQ_PSN);
}

void Host::move_to(ibv_qp_state target) {
    ibv_qp_attr attr{};
    attr.qp_state = target;
    must(ibv_modify_qp(qp.get(), &attr, IBV_QP_STATE) == 0, "ibv_modify_qp");
}

ibv_qp_state Host::state() {
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    must(ibv_query_qp(qp.get(), &attr, IBV_QP_STATE, &init) == 0, "ibv_query_qp");
    return attr.qp_state;
}

ibv_sge Host::range(size_t offset, size_t length) {
    return {remote(offset).address, static_cast<uint32_t>(length), mr->lkey};
}

Remote Host::remote(size_t offset) const {
    return {reinterpret_cast<uintptr_t>(memory.data()) + offset, mr->rkey};
}

void Host::fill(size_t offset, const Bytes& bytes) { std::ranges::copy(bytes, &memory[offset]); }

Bytes Host::bytes(size_t offset, size_t length) const {
    return {memory.data() + offset, memory.data() + offset + length};
}

int Host::receive(std::vector<ibv_sge> entries, uint64_t id) {
    ibv_recv_wr request{id, nullptr, entries.data(), static_cast<int>(entries.size())};
    ibv_recv_wr* bad = nullptr;
    return srq ? ibv_post_srq_recv(srq.get(), &request, &bad)
               : ibv_post_recv(qp.get(), &request, &bad);
}

int Host::post(ibv_wr_opcode opcode, std::vector<ibv_sge> entries, Remote target,
               const std::function<void(ibv_send_wr&)>& adjust) {
    ibv_send_wr request{};
    request.opcode = opcode;
    request.sg_list = entries.data();
    request.num_sge = static_cast<int>(entries.size());
    request.send_flags = IBV_SEND_SIGNALED;
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic = {target.address, 1, 0, target.key};
    } else {
        request.wr.rdma = {target.address, target.key};
    }
    if (adjust) adjust(request);
    ibv_send_wr* bad = nullptr;
    return ibv_post_send(qp.get(), &request, &bad);
}

ibv_wc_status Host::run(ibv_wr_opcode opcode, std::vector<ibv_sge> entries, Remote target,
                        const std::function<void(ibv_send_wr&)>& adjust) {
    errno = post(opcode, std::move(entries), target, adjust);
    must(errno == 0, "ibv_post_send");
    return completion().status;
}

std::optional<ibv_wc> Host::poll(std::chrono::milliseconds limit) {
    ibv_wc wc{};
    if (!eventually([&] { return ibv_poll_cq(cq.get(), 1, &wc) == 1; }, limit)) return std::nullopt;
    return wc;
}

ibv_wc Host::completion() {
    const std::optional<ibv_wc> wc = poll(10s);
    if (!wc) throw std::runtime_error("no completion came");
    return *wc;
}

ibv_async_event Host::async_event() {
    ibv_async_event event{};
    must(is_readable(context->async_fd, 10s) && ibv_get_async_event(context.get(), &event) == 0,
         "no asynchronous event came");
    ibv_ack_async_event(&event);
    return event;
}

Pair::Pair(const Options& first, const Options& second) : a(first), b(second) {
    a.connect(b.address());
    b.connect(a.address());
}

ibv_wc_status send_checked(Pair& pair, size_t size) {
    auto& [a, b] = pair;
    a.fill(0, pattern(size, 99));
    b.fill(0, Bytes(size));
    EXPECT_EQ(b.receive({b.range(0, size)}), 0);
    const ibv_wc_status status = a.run(IBV_WR_SEND, {a.range(0, size)});
    if (status == IBV_WC_SUCCESS) {
        EXPECT_EQ(b.completion().status, IBV_WC_SUCCESS);
        EXPECT_EQ(b.bytes(0, size), pattern(size, 99));
    }
    return status;
}

}  // namespace verbs_test
