// The table of commands, and those for the device, domains, regions and address handles.
#include <rdma/mlx5-abi.h>

#include "contrib/softhca/connectx/command.h"

namespace softhca::connectx {
namespace {

void query_device(Session& session, Command& command) {
    const ibv_device_attr& limits = session.limits();
    ib_uverbs_ex_query_device_resp reply{};
    reply.response_length = offsetof(ib_uverbs_ex_query_device_resp, odp_caps);
    ib_uverbs_query_device_resp& told = reply.base;
    told.fw_ver = uint64_t{1} << 32U;
    told.node_guid = limits.node_guid;
    told.sys_image_guid = limits.sys_image_guid;
    told.max_mr_size = limits.max_mr_size;
    told.page_size_cap = limits.page_size_cap;
    told.vendor_id = limits.vendor_id == 0 ? 0x02c9 : limits.vendor_id;
    told.vendor_part_id = limits.vendor_id == 0 ? 4123 : limits.vendor_part_id;
    told.device_cap_flags = limits.device_cap_flags;
    told.max_qp = limits.max_qp;
    told.max_qp_wr = limits.max_qp_wr;
    told.max_sge = limits.max_sge;
    told.max_sge_rd = limits.max_sge_rd;
    told.max_cq = limits.max_cq;
    told.max_cqe = limits.max_cqe;
    told.max_mr = limits.max_mr;
    told.max_pd = limits.max_pd;
    told.max_qp_rd_atom = limits.max_qp_rd_atom;
    told.max_res_rd_atom = limits.max_res_rd_atom;
    told.max_qp_init_rd_atom = limits.max_qp_init_rd_atom;
    told.atomic_cap = limits.atomic_cap;
    told.max_ah = limits.max_ah;
    told.max_srq = limits.max_srq;
    told.max_srq_wr = limits.max_srq_wr;
    told.max_srq_sge = limits.max_srq_sge;
    told.max_pkeys = limits.max_pkeys;
    told.local_ca_ack_delay = limits.local_ca_ack_delay;
    told.phys_port_cnt = limits.phys_port_cnt;
    command.reply(reply);
}

// For the commands whose core part is only a handle.
template <class Object>
void destroy(Table<Object*>& table, Command& command, int (*verb)(Object*)) {
    const auto handle = command.core<uint32_t>();
    Object* object = look_up(table, handle);
    const std::lock_guard guard(Adapter::get().mutex);
    done(verb(object));
    table.erase(handle);
}

void alloc_pd(Session& session, Command& command) {
    const uint32_t handle =
        enter(session.pds, session.new_handle(), made(ibv_alloc_pd(session.verbs())));
    command.reply(handle);
    command.driver_reply(mlx5_ib_alloc_pd_resp{handle});
}

void reg_mr(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_reg_mr>();
    ibv_mr* mr = made(ibv_reg_mr_iova2(look_up(session.pds, request.pd_handle),
                                       at_address<void>(request.start), request.length,
                                       request.hca_va, request.access_flags));
    ib_uverbs_reg_mr_resp reply{};
    reply.mr_handle = enter(session.mrs, session.new_handle(), mr);
    reply.lkey = mr->lkey;
    reply.rkey = mr->rkey;
    command.reply(reply);
}

// Only on Ethernet does the provider ask the kernel.
void create_ah(Session& session, Command& command) {
    const auto request = command.core<ib_uverbs_create_ah>();
    const ib_uverbs_ah_attr& given = request.attr;
    ibv_ah_attr address{{{},
                         given.grh.flow_label,
                         given.grh.sgid_index,
                         given.grh.hop_limit,
                         given.grh.traffic_class},
                        given.dlid,
                        given.sl,
                        given.src_path_bits,
                        given.static_rate,
                        given.is_global,
                        given.port_num};
    std::ranges::copy(given.grh.dgid, address.grh.dgid.raw);
    ibv_ah* ah = made(ibv_create_ah(look_up(session.pds, request.pd_handle), &address));
    command.reply(enter(session.ahs, session.new_handle(), ah));
    mlx5_ib_create_ah_resp reply{};
    reply.response_length = sizeof reply;
    std::ranges::copy(mac_of(address.grh.dgid), reply.dmac);
    command.driver_reply(reply);
}

constexpr uint32_t extended(uint32_t number) { return number | IB_USER_VERBS_CMD_FLAG_EXTENDED; }

struct Handler {
    uint32_t number;
    void (*run)(Session&, Command&);
};

constexpr auto kHandlers = std::to_array<Handler>({
    {IB_USER_VERBS_CMD_QUERY_DEVICE, query_device},
    {extended(IB_USER_VERBS_EX_CMD_QUERY_DEVICE), query_device},
    {IB_USER_VERBS_CMD_ALLOC_PD, alloc_pd},
    {IB_USER_VERBS_CMD_DEALLOC_PD,
     [](Session& session, Command& command) { destroy(session.pds, command, ibv_dealloc_pd); }},
    {IB_USER_VERBS_CMD_REG_MR, reg_mr},
    {IB_USER_VERBS_CMD_DEREG_MR,
     [](Session& session, Command& command) { destroy(session.mrs, command, ibv_dereg_mr); }},
    {IB_USER_VERBS_CMD_CREATE_AH, create_ah},
    {IB_USER_VERBS_CMD_DESTROY_AH,
     [](Session& session, Command& command) { destroy(session.ahs, command, ibv_destroy_ah); }},
    {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, create_channel},
    {IB_USER_VERBS_CMD_CREATE_CQ, create_cq},
    {extended(IB_USER_VERBS_EX_CMD_CREATE_CQ), create_cq},
    {IB_USER_VERBS_CMD_RESIZE_CQ, resize_cq},
    {IB_USER_VERBS_CMD_DESTROY_CQ, destroy_cq},
    {IB_USER_VERBS_CMD_CREATE_SRQ, create_srq},
    {IB_USER_VERBS_CMD_MODIFY_SRQ, modify_srq},
    {IB_USER_VERBS_CMD_QUERY_SRQ, query_srq},
    {IB_USER_VERBS_CMD_DESTROY_SRQ, destroy_srq},
    {IB_USER_VERBS_CMD_CREATE_QP, create_qp},
    {extended(IB_USER_VERBS_EX_CMD_CREATE_QP), create_qp},
    {IB_USER_VERBS_CMD_MODIFY_QP, modify_qp},
    {extended(IB_USER_VERBS_EX_CMD_MODIFY_QP), modify_qp},
    {IB_USER_VERBS_CMD_QUERY_QP, query_qp},
    {IB_USER_VERBS_CMD_DESTROY_QP, destroy_qp},
});

}  // namespace

void run_write_command(Session& session, std::span<const char> bytes) {
    Command command(bytes);
    const auto* handler = std::ranges::find(kHandlers, command.number(), &Handler::number);
    require(handler != kHandlers.end(), EOPNOTSUPP);
    {
        // Hardware would see to an earlier doorbell before its firmware got to this command.
        const std::lock_guard guard(Adapter::get().mutex);
        Adapter::get().work();
    }
    handler->run(session, command);
}

}  // namespace softhca::connectx
