// Which ranks are known to be blocked, and which of those can never go on.
//
// An open request proves nothing, since its rank may be computing. Nor does one look, since the
// ranks are read one after another. So a rank counts as blocked only if it has polled from one look
// to the next inside the same blocking call.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "contrib/tools/top/json.h"

namespace openib::top {

using RankName = std::pair<int64_t, int64_t>;  // job and rank
inline constexpr int64_t kAny = -1;

inline RankName name_of(const Json& row) {
    return {integer(row, "job"), integer(row, "rank", kAny)};
}

// Whether a second look at these ranks could show more.
bool has_open_requests(const Json& ranks);
// Sets `still` in each rank that has run since the earlier look, and has the same requests open.
void mark_still_ranks(Json& ranks, const Json& earlier);

class WaitGraph {
public:
    // `hosts` must outlive it.
    explicit WaitGraph(const Json& hosts);

    const std::map<RankName, const Json*>& ranks() const { return ranks_; }
    // Null if it is not in view.
    const Json& rank(const RankName& name) const;

    // For each blocked rank, those of which any could let it go on.
    const std::map<RankName, std::set<RankName>>& blocked() const { return blocked_; }
    // It is in MPI_Finalize, or is blocked on none but such ranks and each other.
    bool is_stuck(const RankName& name) const { return stuck_.contains(name); }
    // The blocked ranks that wait for this one, directly or through others.
    std::set<RankName> held_up_by(const RankName& name) const;

private:
    void add_rank(const RankName& name, const Json& rank);
    void find_stuck_ranks();
    bool is_unmatched(const RankName& sender, const Json& send) const;
    std::set<RankName> absent_from_collective(int64_t job) const;
    bool is_wholly_in_view(const Json& rank) const;

    std::map<RankName, const Json*> ranks_;
    std::map<int64_t, int64_t> ranks_in_view_;  // by job
    std::set<RankName> receiving_;              // a matched message has yet to be transferred
    std::set<RankName> expecting_;              // a message is on its way there
    std::map<RankName, std::set<RankName>> blocked_;
    std::map<RankName, std::vector<RankName>> waiters_;
    std::set<RankName> stuck_;
};

}  // namespace openib::top
