#include "btl_openib/verbs/ece.h"

#include "btl_openib/base/data_lock.h"

namespace openib {

Ece query_ece(ibv_qp* qp) {
    DataLock::forbid("ibv_query_ece");
    ibv_ece ece{};
    if (ibv_query_ece(qp, &ece) != 0 || ece.options == 0) return {};
    return {ece.vendor_id, ece.options};
}

// The bits mean nothing to us, or to another vendor.
bool adopt_ece(ibv_qp* qp, Ece offered, Ece peers) {
    DataLock::forbid("ibv_set_ece");
    if (offered.options == 0) return false;
    ibv_ece wanted{offered.vendor, peers.vendor == offered.vendor ? peers.options : 0, 0};
    return ibv_set_ece(qp, &wanted) == 0 && wanted.options != 0;
}

}  // namespace openib
