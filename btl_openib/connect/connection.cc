#include "btl_openib/connect/connection.h"

#include <algorithm>

namespace openib {

std::vector<Link*> Connection::rails() const {
    std::vector<Link*> chosen;
    const auto consider = [&](Link* link) {
        const auto clashes = [&](const Link* rail) { return share_a_port(rail->path, link->path); };
        if (link->ready() && std::ranges::none_of(chosen, clashes)) chosen.push_back(link);
    };
    for (const Route& route : routes) {
        for (const auto& link : links) {
            if (link->path.local_port == route.path.local_port &&
                link->path.remote_port == route.path.remote_port) {
                consider(link.get());
            }
        }
    }
    for (const auto& link : links) consider(link.get());
    return chosen;
}

}  // namespace openib
