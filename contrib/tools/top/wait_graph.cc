#include "contrib/tools/top/wait_graph.h"

#include <algorithm>

namespace openib::top {
namespace {

constexpr int64_t kWorld = 0;  // the context of MPI_COMM_WORLD

bool has_requests(const Json& rank) {
    return !rows(rank, "posted").empty() || !rows(rank, "sends").empty();
}

const Json* blocking_row(const Json& rank, const char* table) {
    const Json& list = rows(rank, table);
    const auto found = std::find_if(list.begin(), list.end(), [](const Json& row) {
        return member(row, "blocking") == true && !row.contains("collective");
    });
    return found == list.end() ? nullptr : &*found;
}

}  // namespace

bool has_open_requests(const Json& ranks) {
    return std::any_of(ranks.begin(), ranks.end(), has_requests);
}

void mark_still_ranks(Json& ranks, const Json& earlier) {
    std::map<int64_t, const Json*> by_process;
    for (const Json& rank : earlier) by_process[integer(rank, "pid")] = &rank;
    for (Json& rank : ranks) {
        const Json* before = by_process[integer(rank, "pid")];
        if (!before || !has_requests(rank)) continue;
        rank["still"] = integer(rank, "cpu_ns") > integer(*before, "cpu_ns") &&
                        string(rank, "state") != "stopped" &&
                        rows(rank, "posted") == rows(*before, "posted") &&
                        rows(rank, "sends") == rows(*before, "sends");
    }
}

WaitGraph::WaitGraph(const Json& hosts) {
    for (const Json& host : hosts) {
        for (const Json& rank : rows(host, "ranks"))
            if (!rank.contains("error")) ranks_[name_of(rank)] = &rank;
    }
    for (const auto& [name, rank] : ranks_) {
        ++ranks_in_view_[name.first];
        for (const Json& send : rows(*rank, "sends"))
            if (!is_unmatched(name, send)) receiving_.insert(name_of(send));
        for (const Json& peer : rows(*rank, "peers")) {
            if (integer(peer, "unsent") != 0 || integer(peer, "unacknowledged") != 0)
                expecting_.insert(name_of(peer));
        }
    }
    for (const auto& [name, rank] : ranks_) add_rank(name, *rank);
    find_stuck_ranks();
}

const Json& WaitGraph::rank(const RankName& name) const {
    static const Json none;
    const auto found = ranks_.find(name);
    return found == ranks_.end() ? none : *found->second;
}

bool WaitGraph::is_unmatched(const RankName& sender, const Json& send) const {
    const Json& messages = rows(rank(name_of(send)), "unexpected");
    return std::any_of(messages.begin(), messages.end(), [&](const Json& message) {
        return name_of(message) == sender && member(message, "bytes") == member(send, "bytes");
    });
}

bool WaitGraph::is_wholly_in_view(const Json& rank) const {
    const Json& peers = rows(rank, "peers");
    return ranks_in_view_.at(integer(rank, "job")) == integer(rank, "size") &&
           std::all_of(peers.begin(), peers.end(), [&](const Json& peer) {
               return member(peer, "job") == member(rank, "job");
           });
}

// The root of a small MPI_Barrier receives from any rank, and so names none.
std::set<RankName> WaitGraph::absent_from_collective(int64_t job) const {
    const auto is_part = [](const Json& receive) {
        return receive.contains("collective") && integer(receive, "context") == kWorld;
    };
    std::set<RankName> absent;
    for (const auto& [name, rank] : ranks_) {
        const Json& posted = rows(*rank, "posted");
        if (name.first == job && std::none_of(posted.begin(), posted.end(), is_part))
            absent.insert(name);
    }
    return absent;
}

// Enters the rank among the stuck unless its own state shows a way out.
void WaitGraph::add_rank(const RankName& name, const Json& rank) {
    if (member(rank, "finalizing") == true) return static_cast<void>(stuck_.insert(name));
    if (member(rank, "still") != true || member(rank, "thread_multiple") == true) return;

    std::set<RankName> awaited;
    bool is_hopeless = true;
    const auto add_receive = [&](const Json& receive) {
        const bool from_any = integer(receive, "source") == kAny;
        awaited.insert(from_any ? RankName{name.first, kAny} : name_of(receive));
        if (from_any && receive.contains("collective") && integer(receive, "context") == kWorld)
            awaited.merge(absent_from_collective(name.first));
        if (expecting_.contains(name) || (from_any && !is_wholly_in_view(rank)))
            is_hopeless = false;
    };
    const auto add_send = [&](const Json& send) {
        awaited.insert(name_of(send));
        if (!is_unmatched(name, send)) is_hopeless = false;
    };
    const Json& posted = rows(rank, "posted");
    if (const Json* send = blocking_row(rank, "sends")) {
        add_send(*send);
    } else if (const Json* receive = blocking_row(rank, "posted")) {
        add_receive(*receive);
    } else if (std::any_of(posted.begin(), posted.end(),
                           [](const Json& row) { return member(row, "blocking") == true; })) {
        // A collective may take its next step when any one of its requests ends.
        for (const Json& part : posted)
            if (part.contains("collective")) add_receive(part);
        for (const Json& part : rows(rank, "sends")) add_send(part);
        if (receiving_.contains(name) || !is_wholly_in_view(rank) ||
            rank.contains("posted_omitted") || rank.contains("sends_omitted"))
            is_hopeless = false;
    } else {
        return;
    }
    for (const RankName& other : awaited) waiters_[other].push_back(name);
    blocked_[name] = std::move(awaited);
    if (is_hopeless) stuck_.insert(name);
}

// Hope spreads from each rank that is not stuck to those that wait for it, or for any rank.
void WaitGraph::find_stuck_ranks() {
    std::vector<RankName> hopeful;
    for (const auto& [name, waiters] : waiters_)
        if (name.second != kAny && !is_stuck(name)) hopeful.push_back(name);
    for (const auto& [name, rank] : ranks_)
        if (!is_stuck(name)) hopeful.push_back(name);
    std::set<RankName> seen;
    while (!hopeful.empty()) {
        const RankName name = hopeful.back();
        hopeful.pop_back();
        if (!seen.insert(name).second) continue;
        stuck_.erase(name);
        hopeful.emplace_back(name.first, kAny);
        if (const auto found = waiters_.find(name); found != waiters_.end())
            hopeful.insert(hopeful.end(), found->second.begin(), found->second.end());
    }
}

std::set<RankName> WaitGraph::held_up_by(const RankName& name) const {
    std::set<RankName> held;
    for (std::vector<RankName> next{name}; !next.empty();) {
        const auto found = waiters_.find(next.back());
        next.pop_back();
        if (found == waiters_.end()) continue;
        for (const RankName& waiter : found->second)
            if (held.insert(waiter).second) next.push_back(waiter);
    }
    return held;
}

}  // namespace openib::top
