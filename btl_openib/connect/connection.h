// All that is known about reaching one peer, and the links to it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "btl_openib/connect/link.h"

namespace openib {

struct Route {
    Path path;
    bool fallback = false;  // an earlier route joins the same addresses through a better carrier
    bool proven = false;    // it has worked
    uint8_t failures = 0;
    Time failed_at{};

    void note_failure(Time now) {
        failures += failures < UINT8_MAX;
        failed_at = now;
    }
};

struct Fault {
    Path path;
    std::string cause;
};

struct Connection : Chore {
    // The ready links that share no port with a better one, best first.
    std::vector<Link*> rails() const;

    Link* first_ready_link() const {
        for (const auto& link : links) {
            if (link->ready()) return link.get();
        }
        return nullptr;
    }

    void note_fault(const Path& path, std::string cause) {
        if (!first_fault) first_fault = Fault{path, std::move(cause)};
    }

    ProcessName name;
    std::optional<Card> card;  // unset for a peer that called us, until someone needs it
    std::vector<Route> routes;
    uint32_t routes_made_for = 0;  // the connector's generation; 0 is out of date
    std::vector<std::unique_ptr<Link>> links;
    std::optional<Time> seeking_since;  // without a ready link
    std::optional<Fault> first_fault;   // of the present trouble
};

inline bool share_a_port(const Path& one, const Path& other) {
    return one.local_port == other.local_port || one.remote_port == other.remote_port;
}

}  // namespace openib
