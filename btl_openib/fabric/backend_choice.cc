#include "btl_openib/fabric/backend_choice.h"

#include <fmt/format.h>

#include "btl_openib/fabric/paths.h"

namespace openib {

LoopbackRoute loopback_route(const Port& port, const QueuePairConfig& config) {
    const PortAddress& own = port.card.addresses.front();
    const Path path{
        .kind = own.kind,
        .local_gid = own.gid,
        .remote_gid = own.gid,
        .remote_lid = port.card.lid,
        .global = port.card.needs_grh || port.card.link_layer != LinkLayer::kInfiniBand};
    return {address_vector(port, path, config), port.pkey_indices.front()};
}

BackendChoice choose_backend(const Port& port, const QueuePairConfig& config) {
    BackendChoice choice;
    // On iWARP only the connection manager can connect, so there is no cheap test.
    if (port.device->iwarp || port.card.addresses.empty() || port.pkey_indices.empty())
        return choice;
    for (const Backend backend : {Backend::kDirect, Backend::kExtended}) {
        if (backend > config.fastest_backend) continue;
        try {
            test_backend(*port.device, backend, loopback_route(port, config));
            choice.backend = backend;
            break;
        } catch (const std::runtime_error& error) {
            const auto* refusal = dynamic_cast<const std::system_error*>(&error);
            if (refusal &&
                (refusal->code().value() == EOPNOTSUPP || refusal->code().value() == ENOSYS))
                continue;
            choice.failures.push_back(fmt::format("The {} back end failed its self-test on {}: {}.",
                                                  name_of(backend), port.card.name, error.what()));
        }
    }
    return choice;
}

}  // namespace openib
