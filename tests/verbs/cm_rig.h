// Connects two hosts' own queue pairs through librdmacm.
#pragma once

#include <rdma/rdma_cma.h>

#include "tests/verbs/rig.h"

namespace verbs_test {

struct CmEvent {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;
    Bytes data;
};

// An event channel, and the identifiers on it.
class CmSide {
public:
    CmSide();
    ~CmSide();
    CmSide(const CmSide&) = delete;
    CmSide& operator=(const CmSide&) = delete;

    rdma_cm_id* make_id();
    void destroy(rdma_cm_id* id);
    // Listens on the host's IPv4 address, and gives that with the port.
    sockaddr_in listen(const Host& host);
    // Gives an identifier that is ready to connect.
    rdma_cm_id* resolve(sockaddr_in target);
    CmEvent next();
    CmEvent expect(rdma_cm_event_type type);

    rdma_event_channel* const channel;

private:
    std::vector<rdma_cm_id*> ids_;
};

sockaddr_in ip_of(const Host& host);
bool is_iwarp(const Host& host);
rdma_conn_param parameters(const ibv_qp& qp, const Bytes& data);

// `a` connects, and `b` accepts.
struct CmPair {
    CmPair();
    Host a;
    Host b;
    CmSide client;
    CmSide server;
    rdma_cm_id* active = nullptr;
    rdma_cm_id* passive = nullptr;
    Bytes request_data;
    Bytes reply_data;
};

}  // namespace verbs_test
