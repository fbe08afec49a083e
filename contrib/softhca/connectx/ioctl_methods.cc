#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <unistd.h>

#include <cstring>

#include "contrib/softhca/connectx/uverbs.h"

namespace softhca::connectx {
namespace {

class Attributes {
public:
    explicit Attributes(ib_uverbs_ioctl_hdr& header) : all_(header.attrs, header.num_attrs) {}

    // Values of up to 8 bytes lie in the attribute itself. What the caller left out reads as 0.
    template <class Value>
    [[nodiscard]] Value in(uint16_t id) const {
        const ib_uverbs_attr& attribute = find(id);
        Value value{};
        std::memcpy(static_cast<void*>(&value),
                    attribute.len <= sizeof attribute.data ? &attribute.data
                                                           : at_address<const void>(attribute.data),
                    std::min<size_t>(attribute.len, sizeof value));
        return value;
    }
    template <class Value>
    void out(uint16_t id, const Value& value) const {
        ib_uverbs_attr& attribute = find(id);
        std::memset(at_address<void>(attribute.data), 0, attribute.len);
        std::memcpy(at_address<void>(attribute.data), &value,
                    std::min<size_t>(attribute.len, sizeof value));
        attribute.flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
    // The `data` of a handle or a descriptor is its number, in either direction.
    [[nodiscard]] ib_uverbs_attr& find(uint16_t id) const {
        const auto found = std::ranges::find(all_, id, &ib_uverbs_attr::attr_id);
        require(found != all_.end());
        return *found;
    }

private:
    std::span<ib_uverbs_attr> all_;
};

// The sizes are a ConnectX-6's. With no fixed doorbell registers, the provider asks for pages.
void get_context(Session& session, const Attributes& attributes) {
    const auto request = attributes.in<mlx5_ib_alloc_ucontext_req_v2>(UVERBS_ATTR_UHW_IN);
    require((request.flags & MLX5_IB_ALLOC_UCTX_DEVX) == 0 &&
                (request.lib_caps & MLX5_LIB_CAP_DYN_UAR) != 0,
            EOPNOTSUPP);
    mlx5_ib_alloc_ucontext_resp reply{};
    reply.response_length = sizeof reply;
    reply.qp_tab_size = 1U << 18U;
    reply.bf_reg_size = 512;
    reply.cache_line_size = 64;
    reply.max_sq_desc_sz = kLargestWqe;
    reply.max_rq_desc_sz = 512;
    reply.max_send_wqebb = 32768;
    reply.max_recv_wr = std::min(session.limits().max_qp_wr, 32768);
    reply.max_srq_recv_wr = std::min(session.limits().max_srq_wr, 32767);
    reply.num_ports = session.limits().phys_port_cnt;
    reply.cqe_version = 1;
    if (session.context().profile().ece_options != 0)
        reply.comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE;
    reply.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_CREATE_AH;
    reply.log_uar_size = 12;
    reply.num_uars_per_page = getpagesize() >> reply.log_uar_size;
    reply.num_dyn_bfregs = 1024;
    attributes.out(UVERBS_ATTR_UHW_OUT, reply);
    attributes.out(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, session.verbs()->num_comp_vectors);
    attributes.out(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT,
                   uint64_t{IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS});
}

void make_async_file(Session& session, const Attributes& attributes) {
    const std::lock_guard guard(Adapter::get().mutex);
    require(!session.async_file);
    attributes.find(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).data =
        session.async_file.emplace(sizeof(ib_uverbs_async_event_desc)).reader();
}

void make_doorbell_page(Session& session, const Attributes& attributes) {
    const std::lock_guard guard(Adapter::get().mutex);
    const uint32_t page = session.add_doorbell_page();
    attributes.find(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE).data = page;
    attributes.out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, page);
    attributes.out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64_t{page} * getpagesize());
    attributes.out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, getpagesize());
}

// Only newer headers have the field for XDR.
template <class Reply, class PortAttributes>
void copy_extended_speed(Reply& reply, const PortAttributes& port) {
    if constexpr (requires { reply.active_speed_ex = port.active_speed_ex; }) {
        reply.active_speed_ex = port.active_speed_ex;
    }
}

void query_port(Session& session, const Attributes& attributes) {
    ibv_port_attr port{};
    done(ibv_query_port(session.verbs(), attributes.in<uint64_t>(UVERBS_ATTR_QUERY_PORT_PORT_NUM),
                        &port));
    ib_uverbs_query_port_resp_ex reply{};
    ib_uverbs_query_port_resp& old = reply.legacy_resp;
    old.port_cap_flags = port.port_cap_flags;
    old.max_msg_sz = port.max_msg_sz;
    old.gid_tbl_len = port.gid_tbl_len;
    old.pkey_tbl_len = port.pkey_tbl_len;
    old.lid = port.lid;
    old.sm_lid = port.sm_lid;
    old.state = port.state;
    old.max_mtu = port.max_mtu;
    old.active_mtu = port.active_mtu;
    old.lmc = port.lmc;
    old.max_vl_num = port.max_vl_num;
    old.subnet_timeout = port.subnet_timeout;
    old.active_width = port.active_width;
    old.active_speed = port.active_speed;
    old.phys_state = port.phys_state;
    old.link_layer = port.link_layer;
    old.flags = port.flags;
    copy_extended_speed(reply, port);
    attributes.out(UVERBS_ATTR_QUERY_PORT_RESP, reply);
}

void query_gid(Session& session, const Attributes& attributes) {
    ibv_gid_entry entry{};
    done(ibv_query_gid_ex(session.verbs(),
                          attributes.in<uint64_t>(UVERBS_ATTR_QUERY_GID_ENTRY_PORT),
                          attributes.in<uint64_t>(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX), &entry,
                          attributes.in<uint32_t>(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)));
    attributes.out(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, entry);
}

void query_gid_table(Session& session, const Attributes& attributes) {
    const ib_uverbs_attr& table = attributes.find(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    const ssize_t found = _ibv_query_gid_table(
        session.verbs(), at_address<ibv_gid_entry>(table.data), table.len / sizeof(ibv_gid_entry),
        attributes.in<uint32_t>(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS),
        attributes.in<uint64_t>(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE));
    require(found >= 0);
    attributes.out(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, int64_t{found});
}

void register_dmabuf(Session& session, const Attributes& attributes) {
    ibv_mr* mr = made(ibv_reg_dmabuf_mr(
        look_up(session.pds, attributes.find(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE).data),
        attributes.in<uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
        attributes.in<uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_LENGTH),
        attributes.in<uint64_t>(UVERBS_ATTR_REG_DMABUF_MR_IOVA),
        attributes.in<int>(UVERBS_ATTR_REG_DMABUF_MR_FD),
        attributes.in<int>(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)));
    attributes.find(UVERBS_ATTR_REG_DMABUF_MR_HANDLE).data =
        enter(session.mrs, session.new_handle(), mr);
    attributes.out(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, mr->lkey);
    attributes.out(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, mr->rkey);
}

// The start of a firmware command or of its reply. Bits are counted from the top of the first byte.
struct FirmwareMessage {
    [[nodiscard]] unsigned half_word(size_t bit) const {
        return bytes[bit / 8] << 8U | bytes[bit / 8 + 1];
    }
    void set(size_t bit, bool value) { bytes[bit / 8] |= value ? 0x80U >> bit % 8 : 0; }

    std::array<uint8_t, 64> bytes{};
};

// ibv_query_qp_data_in_order rests on these two: whether the firmware can tell, and what it tells.
void query_capabilities(Session& session, const Attributes& attributes) {
    constexpr unsigned kQueryCapabilities = 0x100;
    constexpr size_t kModifierBit = 48;
    constexpr unsigned kCurrentGeneralOnes = 1;
    constexpr size_t kTellsOrderBit = 226;
    const auto command = attributes.in<FirmwareMessage>(MLX5_IB_ATTR_DEVX_OTHER_CMD_IN);
    require(session.context().profile().in_order && command.half_word(0) == kQueryCapabilities &&
                command.half_word(kModifierBit) == kCurrentGeneralOnes,
            EPROTONOSUPPORT);
    FirmwareMessage reply;
    reply.set(kTellsOrderBit, true);
    attributes.out(MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, reply);
}

void query_qp_context(Session& session, const Attributes& attributes) {
    constexpr unsigned kQueryQp = 0x50b;
    constexpr size_t kInOrderBit = 282;
    require(
        attributes.in<FirmwareMessage>(MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN).half_word(0) == kQueryQp,
        EPROTONOSUPPORT);
    const Qp& qp = look_up(session.qps, attributes.find(MLX5_IB_ATTR_DEVX_OBJ_QUERY_HANDLE).data);
    FirmwareMessage reply;
    reply.set(kInOrderBit, ibv_query_qp_data_in_order(qp.verbs, IBV_WR_RDMA_WRITE, 0) != 0);
    attributes.out(MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT, reply);
}

struct Method {
    unsigned object;
    unsigned method;
    void (*run)(Session&, const Attributes&);
};

constexpr auto kMethods = std::to_array<Method>({
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, get_context},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, query_port},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, query_gid},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, query_gid_table},
    {UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, make_async_file},
    {UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, register_dmabuf},
    {MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, query_capabilities},
    {MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY, query_qp_context},
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, make_doorbell_page},
    // The pages go with the device file.
    {MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, [](Session&, const Attributes&) {}},
});

}  // namespace

void run_ioctl_method(Session& session, ib_uverbs_ioctl_hdr& header) {
    const auto* found = std::ranges::find_if(kMethods, [&](const Method& method) {
        return method.object == header.object_id && method.method == header.method_id;
    });
    require(found != kMethods.end(), EPROTONOSUPPORT);
    found->run(session, Attributes(header));
}

}  // namespace softhca::connectx
