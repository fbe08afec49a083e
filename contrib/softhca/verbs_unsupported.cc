// Verbs that the device does not have. Left out, they would reach the real library, which would
// take our objects for its own.
#include <infiniband/verbs.h>

#include <cerrno>

namespace {

int refuse() { return errno = EOPNOTSUPP; }

std::nullptr_t refuse_object() {
    refuse();
    return nullptr;
}

}  // namespace

// NOLINTBEGIN(readability-named-parameter)
extern "C" {

int ibv_attach_mcast(ibv_qp*, const ibv_gid*, uint16_t) { return refuse(); }
int ibv_detach_mcast(ibv_qp*, const ibv_gid*, uint16_t) { return refuse(); }
int ibv_resolve_eth_l2_from_gid(ibv_context*, ibv_ah_attr*, uint8_t*, uint16_t*) {
    return -refuse();
}
int ibv_rereg_mr(ibv_mr*, int, ibv_pd*, void*, size_t, int) {
    refuse();
    return IBV_REREG_MR_ERR_INPUT;
}
ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp*) { return refuse_object(); }
ibv_context* ibv_import_device(int) { return refuse_object(); }
ibv_pd* ibv_import_pd(ibv_context*, uint32_t) { return refuse_object(); }
ibv_mr* ibv_import_mr(ibv_pd*, uint32_t) { return refuse_object(); }
ibv_dm* ibv_import_dm(ibv_context*, uint32_t) { return refuse_object(); }

}  // extern "C"
// NOLINTEND(readability-named-parameter)
