// Our attempts to connect, as the connector's handshakes look from here, and their slots.
//
//     waits for a slot ---> our turn --- request sent ---> the peer's turn <---> the peer is busy
//                              ^------------- reply -------------'
//     Each ends as a link, or as a failure that makes the next attempt wait longer.
#pragma once

#include "btl_openib/peers/eviction.h"
#include "btl_openib/peers/rail_watch.h"
#include "btl_openib/peers/trouble.h"

namespace openib {

struct Attempt {
    enum class Turn : uint8_t { kOurs, kPeers, kPeerIsBusy };

    uint64_t id;
    Path path;
    bool optional;  // the link would only be faster
    Time started_at;
    Turn turn = Turn::kOurs;
    Time news_at{};
};

class Attempts {
public:
    Attempts(PeerTable& peers, LinkSlots& slots, Connector& connector, Eviction& eviction,
             Trouble& trouble, RailWatch& rail_watch)
        : peers_(peers),
          timeouts_(peers.process.timeouts),
          slots_(slots),
          connector_(connector),
          eviction_(eviction),
          trouble_(trouble),
          rail_watch_(rail_watch) {}

    const std::vector<Attempt>& of(const PeerRecord& peer) const { return all_.of(peer).open; }
    // The earliest time for the peer's next one.
    Time next_start(const PeerRecord& peer) const { return all_.of(peer).pace.next; }
    // Of its attempts on this path, and of its links there that had no hello, since its last link.
    size_t failures_on(const PeerRecord& peer, const Path& path) const {
        return std::ranges::count_if(all_.of(peer).failed, std::bind_front(same_route, path));
    }
    bool waits_for_slot(const PeerRecord& peer) const { return all_.of(peer).waits_for_slot; }
    // The delay is ours, or the peer has said that it is busy.
    bool wait_is_excused(const PeerRecord& peer, Time now) const;

    // With `first_in_line`, the peer has waited for a slot and one is free.
    bool has_slot(const PeerRecord& peer, bool first_in_line) const;
    bool has_spare_slot() const { return slots_.spare() != 0 && may_connect(); }
    void wait_for_slot(PeerRecord& peer, Time now);
    // Takes peers out of that line while there are slots, and any for which `still_waits` gives
    // false. `go_on` gets the others.
    void serve_line(const std::function<bool(const PeerRecord&)>& still_waits,
                    const std::function<void(PeerRecord&)>& go_on);

    void start(const PeerRecord& peer, const Candidate& candidate, bool optional, Time now,
               uint64_t id = random_word() | 1);
    void on_news(const PeerRecord& peer, uint64_t id, LinkOwner::AttemptNews news, Time now);
    // `failure` is null for one that has become a link. False if there is no such attempt.
    bool end(const PeerRecord& peer, uint64_t id, const Failure* failure, Time now);
    void cancel_all(const PeerRecord& peer, Cause cause, Time now);
    void cancel_silent(const PeerRecord& peer, Time now);
    void on_link_ready(const PeerRecord& peer, const Link& link, Time now);
    // For an attempt that has failed, or a link that has before its hello.
    void back_off(const PeerRecord& peer, const Path& path, Time now, bool optional = false);
    // Notes what a failure says about its path. `since` is when the link or the attempt began.
    void note_path_failure(const PeerRecord& peer, const Path& path, const Failure& failure,
                           Time since, Time now);
    // It keeps its place in the line for a slot.
    void rest(const PeerRecord& peer);

private:
    struct Progress {
        std::vector<Attempt> open;
        std::vector<Path> failed;  // the latest
        BackOff pace;
        bool waits_for_slot = false;
    };

    bool may_connect() const { return slots_.may_connect(connector_.waiting_requests()); }
    template <class Test>
    void cancel(const PeerRecord& peer, Cause cause, Time now, Test test);

    PeerTable& peers_;
    const Timeouts& timeouts_;
    LinkSlots& slots_;
    Connector& connector_;
    Eviction& eviction_;
    Trouble& trouble_;
    RailWatch& rail_watch_;
    PerPeer<Progress> all_;
};

}  // namespace openib
