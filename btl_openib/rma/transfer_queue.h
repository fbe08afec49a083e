// One peer's puts, gets and atomics: cut into pieces, spread over the rails, and issued again when
// a link fails.
#pragma once

#include <deque>

#include "btl_openib/rma/software_atomics.h"

namespace openib {

class TransferQueue {
public:
    TransferQueue(Resources& resources, Connection& connection, SoftwareAtomics& software,
                  bool is_self)
        : resources_(resources), connection_(connection), software_(software), is_self_(is_self) {}

    // True if all of it has been posted; otherwise pump() must see to it.
    bool start(Transfer& transfer);
    void pump();

    bool idle() const {
        return lanes_idle() && unplanned_.empty() && atomics_.empty() && orphans_.empty() &&
               !software_.asking();
    }
    // Something has yet to be posted.
    bool blocked() const {
        return pieces_waiting_ != 0 || !unplanned_.empty() || !atomics_.empty() ||
               !orphans_.empty();
    }
    uint32_t pieces_finished() const { return pieces_finished_; }

    // A transfer has been large enough to stripe. It waits for settle_rails(), which is told once
    // the other rails are up or are not worth waiting for.
    bool wants_rails() const { return wants_rails_; }
    bool awaits_rails() const { return wants_rails_ && !rails_settled_; }
    void settle_rails() { rails_settled_ = true; }

    // For a link whose queue pair is gone: why its pieces cannot be issued again, if they cannot.
    std::optional<std::string> beyond_recovery(const Link& link);
    // Takes them back. The link must be fenced at both ends.
    void withdraw(const Link& link);
    // What the request with this number was, for a message.
    std::string describe(const Link& link, uint32_t number) const;

    // Fails all that is left. Every link must have been withdrawn.
    void close();

private:
    struct Piece {
        Transfer* transfer;
        size_t offset;
        size_t size;
        uint32_t tries = 0;   // links in a row that failed with it before carrying anything
        uint32_t number = 0;  // of its request on the link
        Buffer* bounce = nullptr;
    };

    struct Lane {
        Link* link;
        std::deque<Piece> waiting;
        std::deque<Piece> in_flight;
        bool has_carried = false;
    };

    bool lanes_idle() const { return pieces_waiting_ == 0 && pieces_in_flight_ == 0; }
    bool is_striped(size_t size) const {
        return resources_.most_rails > 1 && size >= resources_.config.stripe_threshold;
    }
    Lane& lane_of(Link& link);
    void assign(Link& link, const Piece& piece);
    void plan_transfers();
    void stripe(const Piece& whole);
    void plan_atomics();
    Link* link_to_atomic_adapter() const;
    // Posts the start of `rest`, and takes that off it.
    bool post(Lane& lane, Piece& rest);
    static void confirm(const Lane& lane);
    void collect(Lane& lane);
    void account(const Piece& piece, bool failed);

    Resources& resources_;
    Connection& connection_;
    SoftwareAtomics& software_;
    bool is_self_;
    bool wants_rails_ = false;
    bool rails_settled_ = false;
    uint32_t pieces_finished_ = 0;
    size_t pieces_waiting_ = 0;
    size_t pieces_in_flight_ = 0;
    Queue<Transfer> unplanned_;
    Queue<Transfer> atomics_;
    std::vector<Piece> orphans_;  // withdrawn from failed links
    std::vector<Lane> lanes_;
};

}  // namespace openib
