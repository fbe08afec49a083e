#include "contrib/tools/top/waits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "contrib/tools/top/format.h"
#include "contrib/tools/top/wait_graph.h"

namespace openib::top {
namespace {

constexpr std::array kKindsInOrder = {"stopped", "mismatch", "finalized",  "cycle",
                                      "lock",    "awaited",  "transport",  "possible_cycle",
                                      "receive", "send",     "unexpected", "held"};

std::string tag_phrase(const Json& row) {
    if (row.contains("collective")) return "a part of " + shown(row, "collective");
    const int64_t tag = integer(row, "tag");
    return tag == kAny ? "any tag" : fmt::format("tag {}", tag);
}

std::string communicator_phrase(const Json& receive) {
    const std::string name = shown(receive, "communicator");
    return name.empty() ? fmt::format("communicator {}", integer(receive, "context")) : name;
}

// Each cycle of two ranks or more, given the one rank that each waits for.
std::vector<std::vector<RankName>> cycles_in(const std::map<RankName, RankName>& awaited) {
    std::vector<std::vector<RankName>> cycles;
    std::set<RankName> visited;
    for (const auto& start : awaited) {
        std::vector<RankName> trail;
        RankName at = start.first;
        for (; awaited.contains(at) && visited.insert(at).second; at = awaited.at(at))
            trail.push_back(at);
        trail.erase(trail.begin(), std::ranges::find(trail, at));
        if (trail.size() >= 2) cycles.push_back(std::move(trail));
    }
    return cycles;
}

class WaitFinder {
public:
    explicit WaitFinder(const Json& hosts) : graph_(hosts) {
        for (const auto& [name, rank] : graph_.ranks()) {
            self_ = name;
            if (string(*rank, "state") == "stopped") add("stopped", nullptr, "is stopped");
            add_matching(*rank);
            add_peers(*rank);
            add_locks(*rank);
        }
        add_cycles();
        add_awaited_ranks();
    }

    Json sorted() && {
        std::ranges::stable_sort(waits_, {}, [](const Json& wait) {
            return std::ranges::find(kKindsInOrder, string(wait, "kind"));
        });
        return waits_;
    }

private:
    std::string peer_phrase(const Json& row, bool with_state = true) const {
        const RankName peer = name_of(row);
        if (peer.second == kAny) return "any rank";
        if (peer.first != self_.first)
            return fmt::format("rank {} of job {}", peer.second, peer.first);
        const Json& seen = graph_.rank(peer);
        const char* state = string(seen, "state") == "stopped"   ? " (stopped)"
                            : member(seen, "finalizing") == true ? " (in MPI_Finalize)"
                                                                 : "";
        return fmt::format("rank {}{}", peer.second, with_state ? state : "");
    }

    void add(const char* kind, const Json& peer, const std::string& predicate) {
        waits_.push_back({{"job", self_.first},
                          {"rank", self_.second},
                          {"kind", kind},
                          {"peer", member(peer, "rank")},
                          {"text", fmt::format("rank {} {}", self_.second, predicate)}});
    }

    // The message that is most like what this receive asks for, or null. A collective's messages
    // are compared only with those of another collective from the same rank.
    static const Json* near_miss(const Json& receive, const Json& messages) {
        const Json* nearest = nullptr;
        const bool is_collective = receive.contains("collective");
        for (const Json& message : messages) {
            if (message.contains("collective") != is_collective) continue;
            const int64_t tag = integer(receive, "tag");
            const bool from_source =
                integer(receive, "source") == kAny || name_of(receive) == name_of(message);
            const bool same_context = integer(receive, "context") == integer(message, "context");
            const bool same_tag = tag == integer(message, "tag") || tag == kAny;
            // One that matches was caught on its way to the receive.
            if (from_source && same_context && same_tag) return nullptr;
            if (from_source && same_context && tag_phrase(receive) != tag_phrase(message))
                return &message;
            if (!nearest && same_tag && (from_source || (same_context && !is_collective)))
                nearest = &message;
        }
        return nearest;
    }

    // A correct program may receive in another order than the messages come. So a near miss is
    // called a mismatch only once the receive can never end. Gives the message that it names.
    const Json* add_receive(const Json& receive, const Json& messages) {
        const std::string text =
            receive.contains("collective")
                ? fmt::format("waits for {} in {}, on {}", peer_phrase(receive),
                              shown(receive, "collective"), communicator_phrase(receive))
                : fmt::format("waits for {} from {} in {}", tag_phrase(receive),
                              peer_phrase(receive), communicator_phrase(receive));
        const Json* message = near_miss(receive, messages);
        const bool is_hopeless = is_stuck_on(receive);
        if (!message || (!is_hopeless && name_of(*message) != name_of(receive))) {
            add(kind_of(receive, "receive"), receive, text);
            return nullptr;
        }
        const bool elsewhere = integer(*message, "context") != integer(receive, "context");
        const std::string sent =
            tag_phrase(*message) + (elsewhere ? " in another communicator" : "");
        if (is_hopeless) {
            add("mismatch", receive,
                fmt::format("{}, but {} has sent {}", text, peer_phrase(*message, false), sent));
        } else {
            add("receive", receive,
                fmt::format("{}, and has yet to receive {} from it", text, sent));
        }
        return message;
    }

    bool is_stuck_on(const Json& request) const {
        return member(request, "blocking") == true && graph_.is_stuck(self_) &&
               graph_.blocked().contains(self_);
    }

    const char* kind_of(const Json& request, const char* otherwise) const {
        const bool has_left = member(graph_.rank(name_of(request)), "finalizing") == true;
        return has_left && is_stuck_on(request) ? "finalized" : otherwise;
    }

    void add_matching(const Json& rank) {
        std::set<const Json*> explained;
        std::set<RankName> awaited;
        for (const Json& receive : rows(rank, "posted")) {
            explained.insert(add_receive(receive, rows(rank, "unexpected")));
            awaited.insert(name_of(receive));
        }
        for (const Json& send : rows(rank, "sends")) {
            add(kind_of(send, "send"), send,
                fmt::format("waits for {} to receive {}", peer_phrase(send),
                            counted(integer(send, "bytes"), "byte")));
            awaited.insert(name_of(send));
        }
        for (const Json& message : rows(rank, "unexpected")) {
            if (explained.contains(&message)) continue;
            add("unexpected", message,
                fmt::format("has yet to receive {} from {}, {}", tag_phrase(message),
                            peer_phrase(message), counted(integer(message, "bytes"), "byte")));
        }
        // A rank that waits in MPI polls.
        const bool may_wait = member(rank, "still") == true && string(rank, "state") == "running";
        if (may_wait && awaited.size() == 1) only_awaited_[self_] = *awaited.begin();
    }

    void add_peers(const Json& rank) {
        for (const Json& peer : rows(rank, "peers")) {
            std::vector<std::string> parts;
            for (const auto& [key, noun] : {std::pair{"unsent", "unsent message"},
                                            {"unacknowledged", "unacknowledged message"},
                                            {"transfers", "waiting transfer"}}) {
                if (const int64_t count = integer(peer, key)) parts.push_back(counted(count, noun));
            }
            if (parts.empty()) continue;
            add("transport", peer,
                fmt::format("has {} for {}", fmt::join(parts, " and "), peer_phrase(peer)));
        }
    }

    // The ranks in view that hold the lock which `wanted` asks for.
    std::vector<int64_t> holders_of(const Json& window, const Json& wanted) const {
        std::vector<int64_t> holders;
        for (const auto& [name, rank] : graph_.ranks()) {
            for (const Json& other : rows(*rank, "windows")) {
                if (name.first != self_.first || member(other, "id") != member(window, "id"))
                    continue;
                for (const Json& target : rows(other, "targets")) {
                    if (member(target, "target") == member(wanted, "target") &&
                        string(target, "lock") == "held") {
                        holders.push_back(name.second);
                    }
                }
            }
        }
        return holders;
    }

    void add_locks(const Json& rank) {
        for (const Json& window : rows(rank, "windows")) {
            for (const Json& target : rows(window, "targets")) {
                const std::string state = string(target, "lock");
                if (state != "held" && state != "wanted") continue;
                std::string text =
                    fmt::format("{} the lock on target {} of window {}",
                                state == "held" ? "holds" : "waits for", integer(target, "target"),
                                member(window, "id").dump());
                Json holder;
                if (state == "wanted") {
                    const auto holders = holders_of(window, target);
                    if (!holders.empty()) {
                        text += fmt::format(", held by rank {}", fmt::join(holders, " and rank "));
                        holder = {{"rank", holders.front()}};
                        only_awaited_[self_] = {self_.first, holders.front()};
                    }
                }
                add(state == "held" ? "held" : "lock", holder, text);
            }
        }
    }

    void add_cycle(const char* kind, const std::vector<RankName>& cycle, const char* first_step,
                   const char* next_step, const char* end) {
        self_ = cycle.front();
        std::string text;
        for (size_t next = 1; next <= cycle.size(); ++next) {
            text += fmt::format("{} rank {}", next == 1 ? first_step : next_step,
                                cycle[next % cycle.size()].second);
        }
        add(kind, {{"rank", cycle[1].second}}, text + end);
    }

    void add_cycles() {
        std::map<RankName, RankName> stuck_on;
        for (const auto& [name, awaited] : graph_.blocked()) {
            if (graph_.is_stuck(name)) {
                stuck_on[name] = *awaited.rbegin();
                only_awaited_.erase(name);
            } else if (awaited.size() == 1) {
                only_awaited_[name] = *awaited.begin();
            }
        }
        for (const auto& cycle : cycles_in(stuck_on))
            add_cycle("cycle", cycle, "waits for", ", which waits for", "");
        for (const auto& cycle : cycles_in(only_awaited_)) {
            add_cycle("possible_cycle", cycle, "has a request open to", ", which has one to",
                      ". If each is waiting for its request, that is a deadlock");
        }
    }

    // Those at the ends of the chains of blocked ranks, the one that holds up the most first.
    void add_awaited_ranks() {
        constexpr size_t kMostNamed = 8;
        std::set<RankName> ends;
        for (const auto& [name, awaited] : graph_.blocked()) {
            std::ranges::copy_if(awaited, std::inserter(ends, ends.end()), [&](const auto& other) {
                return other.second != kAny && !graph_.blocked().contains(other) &&
                       !graph_.is_stuck(other);
            });
        }
        std::multimap<size_t, std::pair<RankName, std::string>, std::greater<>> by_count;
        for (const RankName& end : ends) {
            const std::set<RankName> held = graph_.held_up_by(end);
            std::vector<int64_t> named;
            for (const RankName& waiter : held)
                if (named.size() < kMostNamed) named.push_back(waiter.second);
            const size_t more = held.size() - named.size();
            by_count.emplace(
                held.size(),
                std::pair(end, fmt::format("{}is waited for by rank{} {}{}",
                                           graph_.rank(end).is_null() ? "(not in view) " : "",
                                           held.size() == 1 ? "" : "s", fmt::join(named, ", "),
                                           more == 0 ? "" : fmt::format(" and {} more", more))));
        }
        for (const auto& [count, sentence] : by_count) {
            self_ = sentence.first;
            add("awaited", nullptr, sentence.second);
        }
    }

    const WaitGraph graph_;
    std::map<RankName, RankName> only_awaited_;
    RankName self_;
    std::vector<Json> waits_;
};

}  // namespace

Json find_waits(const Json& hosts) { return WaitFinder(hosts).sorted(); }

}  // namespace openib::top
