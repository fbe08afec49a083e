// One packet of a write that has taken a slower route than the rest.
#pragma once

#include <memory>

#include "contrib/softhca/context.h"
#include "contrib/softhca/responder.h"

namespace softhca {

class LatePacket {
public:
    // Null unless the hostile mode picks a packet of this message, which then leaves that one out.
    static std::shared_ptr<LatePacket> take_from(Message& message, const Pieces& local,
                                                 Context& context);

    // Places it, unless that has been done. No outage of a port stops it any more.
    ibv_wc_status land(Fabric& fabric);

    // A read has gone ahead of it, so that read does not push it from the target's bus to memory.
    bool overtaken = false;

private:
    Message message_;
    Port source_;
    std::vector<char> bytes_;
};

}  // namespace softhca
