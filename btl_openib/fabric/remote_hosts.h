// What is known of other hosts. Their processes have the same ports, so a card, its paths and
// their health are kept once for each host, and a peer costs only what is its own.
#pragma once

#include <map>
#include <memory>

#include <tuple>
#include "btl_openib/base/clock.h"
#include "btl_openib/fabric/paths.h"
#include "btl_openib/status/board.h"

namespace openib {

// Of the way from one local port to one remote port, through one carrier.
struct PathHealth {
    // The last news was a sign of life.
    bool proven() const { return heard_at > failed_at; }
    bool failing() const { return failed_at > heard_at; }

    void note_life(Time now) {
        heard_at = now;
        failures = 0;
    }
    void note_failure(Time now) {
        failed_at = now;
        failures += failures < UINT8_MAX;
    }

    Time heard_at{};
    Time failed_at{};
    Time tried_at{};      // as an extra rail
    Time barred_until{};  // as an extra rail, after it has failed a request
    uint8_t failures = 0;
    uint8_t tries = 0;  // as an extra rail, since it last answered

    // What it has earned of the share that its reported speed would give it. See RailShares.
    float weight = 0;
    bool has_been_late = false;
};

struct Candidate {
    Path path;
    PathHealth* health;
    uint32_t megabits;  // of the slower port
    bool fallback;      // an earlier candidate joins the same addresses through a better carrier
};

struct RemoteHost {
    Card card;  // with no secret, and 1 for each queue pair number and listening port
    std::vector<Candidate> candidates;
    uint32_t planned_for = 0;  // the version of our own card
    bool reachable = false;
    // For openib_top. They point into `card`, which never changes.
    const char* name = nullptr;
    status::Rows<const char*> port_names;
};

// One process's card, in short.
class Contact {
public:
    // False for a peer that called us, until its card is needed.
    bool has_card() const { return host_ != nullptr; }
    const Card& host_card() const { return host_->card; }
    Card card() const;
    uint32_t datagram_qpn(uint8_t port) const { return numbers()[port]; }

    static status::Entries status();

    uint64_t secret = 0;  // 0 until it is known

private:
    friend class RemoteHosts;

    // Each port's UD queue pair, then the listening ports.
    const uint32_t* numbers() const {
        return many_numbers_ ? many_numbers_.get() : few_numbers_.data();
    }

    RemoteHost* host_ = nullptr;
    std::array<uint32_t, 2> few_numbers_{};
    std::unique_ptr<uint32_t[]> many_numbers_;
};

// Used under the data lock.
class RemoteHosts {
public:
    explicit RemoteHosts(const FabricConfig& config) : config_(config) {}

    const Card& own_card() const { return own_card_; }
    void set_own_card(Card card);

    void learn(Contact& contact, Card card);
    // Best first, whatever their health. The contact must have its card. They last until a card
    // changes.
    const std::vector<Candidate>& candidates(const Contact& contact);
    // Whether any path joins the contact's host to a process with this card of ours.
    bool can_reach(const Contact& contact, const Card& published);
    PathHealth& health(const Path& path);
    // Orders paths that are untried on one host by how the same pair of ports did on the others.
    bool failed_elsewhere(const Contact& contact, const Path& path) const;
    void note_verdict(const Contact& contact, const Path& path, bool works, Time now);

private:
    using PortPair = std::pair<uint8_t, std::string>;  // our index and their name

    const FabricConfig& config_;
    Card own_card_;
    uint32_t version_ = 0;
    std::map<Bytes, RemoteHost> hosts_;
    std::map<std::tuple<uint8_t, CarrierKind, AddressKind, Gid>, PathHealth> health_;
    std::map<PortPair, bool> has_worked_;
};

}  // namespace openib
