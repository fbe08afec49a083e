// A linked peer's further links: rails and queue pairs that large transfers wish for, and the one
// that a stranded transfer needs.
//
//     content --- a large transfer finds too few ---> seeking
//        ^--------- none has for a while ----------------'
//
//     a transfer is stranded ---> one of its adapters is tried --- no link ---> it is copied
#pragma once

#include "btl_openib/peers/attempts.h"
#include "btl_openib/peers/cards.h"

namespace openib {

class ExtraRails {
public:
    ExtraRails(PeerTable& peers, const Routes& routes, const Reporter& reporter, Cards& cards,
               Attempts& attempts, RailWatch& rail_watch)
        : peers_(peers),
          timeouts_(peers.process.timeouts),
          routes_(routes),
          reporter_(reporter),
          cards_(cards),
          attempts_(attempts),
          rail_watch_(rail_watch) {}

    // True while it is seeking.
    bool serve(PeerRecord& peer, Time now);
    bool has_sought(const PeerRecord& peer) const { return all_.of(peer).seeks_until != Time{}; }
    void seek_path_for_transfer(PeerRecord& peer, Time now, bool first_in_line);
    void on_link_ready(const PeerRecord& peer);
    void rest(const PeerRecord& peer) { all_.erase(peer); }

private:
    struct Wish {
        Time seeks_until{};
        Time stranded_since = kNever;
        bool copies = false;  // until its next link
    };

    bool take_turn_to_try(const Candidate& candidate, Time now) const;
    void seek_rails(PeerRecord& peer, Time now);
    void seek_queue_pairs(const PeerRecord& peer, Time now);
    void divert_if_stranded(const PeerRecord& peer, Time now);

    PeerTable& peers_;
    const Timeouts& timeouts_;
    const Routes& routes_;
    const Reporter& reporter_;
    Cards& cards_;
    Attempts& attempts_;
    RailWatch& rail_watch_;
    PerPeer<Wish> all_;
};

}  // namespace openib
