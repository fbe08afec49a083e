// One peer's puts, gets and atomics: it chooses their links, spreads large ones over the rails that
// are there, and issues them again when a link has gone.
#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include "btl_openib/path/lane.h"
#include "btl_openib/path/software_atomics.h"

namespace openib {

class TransferQueue {
public:
    TransferQueue(SendResources& resources, const Links& links, const Contact& contact,
                  Notices& notices, bool is_self)
        : software(resources, notices),
          resources_(resources),
          links_(links),
          contact_(contact),
          is_self_(is_self),
          shares_(resources.domain.process.hosts) {}

    // True if all of it has been posted; otherwise pump() must see to it.
    bool start(Transfer& transfer);
    // Posts it and numbers it, or does nothing and gives false. A put's bytes are copied. Its proof
    // is left to finish_short() or pump().
    [[gnu::always_inline]] bool start_short(ShortTransfers& shorts, Transfer::Op op, void* local,
                                            uint32_t size, uint64_t remote_address) {
        if (blocked_) [[unlikely]]
            return false;
        Lane* lane = links_.size() == 1 && !lanes_.empty() ? lanes_.data() : fastest_lane();
        if (!lane || !lane->post_short(shorts, op, local, size, remote_address)) [[unlikely]]
            return false;
        count(op, size);
        return true;
    }
    // Posts the read that proves them. With `takes_completions`, it then polls for a while as
    // Link::take_confirmation does. True if that has finished those up to `mark`.
    [[gnu::always_inline]] bool finish_short(const ShortTransfers& shorts, uint64_t mark,
                                             bool takes_completions) {
        constexpr unsigned kPolls = 32;
        for (Lane& lane : lanes_) {
            if (!lane.carries(shorts)) continue;
            lane.confirm_now();
            while (takes_completions && lane.link()->take_confirmation(kPolls)) {
                pieces_finished_ += lane.collect(shares_);
                lane.confirm();
                if (shorts.finished() >= mark) return true;
            }
            break;
        }
        return false;
    }
    void pump();

    bool idle() const {
        return !blocked_ && !has_diverted() && !software.asking() &&
               std::ranges::none_of(lanes_, &Lane::in_flight);
    }
    // Something has yet to be posted.
    bool blocked() const { return blocked_; }
    bool in_flight_on(const Link& link) const;
    // The next transfer, if there are links and its memory has no keys for any of them.
    const Transfer* stranded() const;
    uint32_t pieces_finished() const { return pieces_finished_; }

    // Transfers that are stranded go as messages; see detours.h.
    void divert_stranded();
    bool has_diverted() const { return !diverted_.empty() || !asked_.empty(); }
    // The next piece to ask the peer for, unless `most` await their answers.
    std::optional<Piece> ask_for_diverted(size_t largest, size_t most);
    const Piece* oldest_asked() const { return asked_.empty() ? nullptr : &asked_.front(); }
    void finish_oldest_asked();

    // For a link whose queue pair is gone: why its pieces cannot be issued again, if they cannot.
    std::optional<std::string> beyond_recovery(const Link& link);
    // Takes them back. The link must be fenced at both ends, or have none in flight.
    void withdraw(const Link& link);
    std::string describe(const Link& link, uint32_t number) const;
    // Fails all that is left. Every link must have been withdrawn.
    void close();

    SoftwareAtomics software;
    bool lacks_rails = false;  // a large transfer has found fewer than there might be

    static status::Entries status();

private:
    bool is_striped(size_t size) const {
        const auto takes_several = [](const auto& link) { return link->remote().queue_pairs > 1; };
        return size >= resources_.domain.config.stripe_threshold &&
               (resources_.rails.most > 1 || std::ranges::any_of(links_, takes_several));
    }
    void count(Transfer::Op op, size_t size) {
        const bool put = op == Transfer::Op::kPut;
        ++(put ? resources_.counters.put_messages : resources_.counters.get_messages);
        (put ? resources_.counters.put_bytes : resources_.counters.get_bytes) += size;
    }
    Lane& lane_of(Link& link);
    Lane* fastest_lane();
    Link* link_for(const Transfer& transfer) const;
    Link* link_to_atomic_adapter() const;
    std::vector<Link*> rails_for(const Transfer& transfer);
    bool place(const Piece& piece);
    void spread(Piece share, Link& rail);
    void plan_atomics();

    SendResources& resources_;
    const Links& links_;
    const Contact& contact_;
    const bool is_self_;
    bool blocked_ = false;
    uint32_t pieces_finished_ = 0;
    Queue<Transfer> unplanned_;
    Queue<Transfer> atomics_;
    std::vector<Piece> withdrawn_;
    std::list<Piece> diverted_;
    std::list<Piece> asked_;
    std::vector<Lane> lanes_;
    RailShares shares_;
};

}  // namespace openib
