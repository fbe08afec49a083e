#pragma once

#include "btl_openib/connect/handshake.h"
#include "btl_openib/connect/link.h"

namespace openib {

// Where the carriers hand in what they receive.
class HandshakeSink {
public:
    virtual ~HandshakeSink() = default;

    // For carriers of plain messages.
    virtual void on_message(const Handshake& message, CarrierKind carrier) = 0;

    // For librdmacm, which connects the queue pairs itself. Null refuses the request.
    virtual Link* admit(const Handshake& request, CarrierKind carrier) = 0;
    virtual Handshake reply_to(const Handshake& request, const Link& link) const = 0;
};

}  // namespace openib
