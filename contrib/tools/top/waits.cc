#include "contrib/tools/top/waits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "contrib/tools/top/format.h"

namespace openib::top {
namespace {

using RankName = std::pair<int64_t, int64_t>;  // job and rank

constexpr int64_t kAny = -1;
constexpr std::array kKindsInOrder = {"stopped", "mismatch", "cycle",      "lock", "transport",
                                      "receive", "send",     "unexpected", "held"};

RankName name_of(const Json& row) { return {integer(row, "job"), integer(row, "rank", kAny)}; }

// Open MPI's collectives use the negative tags.
std::string tag_phrase(const Json& row) {
    const int64_t tag = integer(row, "tag");
    if (tag == kAny) return "any tag";
    return tag < 0 ? fmt::format("a collective (tag {})", tag) : fmt::format("tag {}", tag);
}

std::string communicator_phrase(const Json& receive) {
    const std::string name = shown(receive, "communicator");
    return name.empty() ? fmt::format("communicator {}", integer(receive, "context")) : name;
}

class WaitFinder {
public:
    explicit WaitFinder(const Json& hosts) {
        for (const Json& host : hosts) {
            for (const Json& rank : rows(host, "ranks"))
                if (!rank.contains("error")) ranks_[name_of(rank)] = &rank;
        }
        for (const auto& [name, rank] : ranks_) {
            self_ = name;
            if (string(*rank, "state") == "stopped") add("stopped", nullptr, "is stopped");
            add_matching(*rank);
            add_peers(*rank);
            add_locks(*rank);
        }
        add_cycles();
    }

    Json sorted() && {
        std::ranges::stable_sort(waits_, {}, [](const Json& wait) {
            return std::ranges::find(kKindsInOrder, string(wait, "kind"));
        });
        return waits_;
    }

private:
    std::string peer_phrase(const Json& row) const {
        const RankName peer = name_of(row);
        if (peer.second == kAny) return "any rank";
        if (peer.first != self_.first)
            return fmt::format("rank {} of job {}", peer.second, peer.first);
        const auto found = ranks_.find(peer);
        const bool stopped = found != ranks_.end() && string(*found->second, "state") == "stopped";
        return fmt::format("rank {}{}", peer.second, stopped ? " (stopped)" : "");
    }

    void add(const char* kind, const Json& peer, const std::string& predicate) {
        waits_.push_back({{"job", self_.first},
                          {"rank", self_.second},
                          {"kind", kind},
                          {"peer", member(peer, "rank")},
                          {"text", fmt::format("rank {} {}", self_.second, predicate)}});
    }

    // The message that the programmer most likely meant for this receive, or null.
    static const Json* near_miss(const Json& receive, const Json& messages) {
        const Json* nearest = nullptr;
        for (const Json& message : messages) {
            const int64_t tag = integer(receive, "tag");
            const int64_t sent_tag = integer(message, "tag");
            const bool from_source =
                integer(receive, "source") == kAny || name_of(receive) == name_of(message);
            const bool same_context = integer(receive, "context") == integer(message, "context");
            const bool same_tag = tag == sent_tag || (tag == kAny && sent_tag >= 0);
            // One that matches was caught on its way to the receive.
            if (from_source && same_context && same_tag) return nullptr;
            if (from_source && same_context) return &message;
            if (!nearest && same_tag && (from_source || same_context)) nearest = &message;
        }
        return nearest;
    }

    void add_matching(const Json& rank) {
        std::set<const Json*> explained;
        std::set<RankName> awaited;
        for (const Json& receive : rows(rank, "posted")) {
            std::string text = fmt::format("waits for {} from {} in {}", tag_phrase(receive),
                                           peer_phrase(receive), communicator_phrase(receive));
            const Json* message = near_miss(receive, rows(rank, "unexpected"));
            if (message) {
                const bool elsewhere = integer(*message, "context") != integer(receive, "context");
                text +=
                    fmt::format(", but {} has sent {}{}", peer_phrase(*message),
                                tag_phrase(*message), elsewhere ? " in another communicator" : "");
                explained.insert(message);
            }
            add(message ? "mismatch" : "receive", receive, text);
            awaited.insert(name_of(receive));
        }
        for (const Json& send : rows(rank, "sends")) {
            add("send", send,
                fmt::format("waits for {} to receive {}", peer_phrase(send),
                            counted(integer(send, "bytes"), "byte")));
            awaited.insert(name_of(send));
        }
        for (const Json& message : rows(rank, "unexpected")) {
            if (explained.contains(&message)) continue;
            add("unexpected", message,
                fmt::format("has no receive for {} from {}, {}", tag_phrase(message),
                            peer_phrase(message), counted(integer(message, "bytes"), "byte")));
        }
        if (awaited.size() == 1) only_awaited_[self_] = *awaited.begin();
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
        for (const auto& [name, rank] : ranks_) {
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

    void add_cycles() {
        std::set<RankName> visited;
        for (const auto& start : only_awaited_) {
            std::vector<RankName> trail;
            RankName at = start.first;
            for (; only_awaited_.contains(at) && visited.insert(at).second; at = only_awaited_[at])
                trail.push_back(at);
            trail.erase(trail.begin(), std::ranges::find(trail, at));
            if (trail.size() < 2) continue;
            self_ = trail.front();
            std::string text;
            for (size_t next = 1; next <= trail.size(); ++next) {
                text += fmt::format("{}waits for rank {}", next == 1 ? "" : ", which ",
                                    trail[next % trail.size()].second);
            }
            add("cycle", {{"rank", trail[1].second}}, text);
        }
    }

    std::map<RankName, const Json*> ranks_;
    std::map<RankName, RankName> only_awaited_;
    RankName self_;
    std::vector<Json> waits_;
};

}  // namespace

Json find_waits(const Json& hosts) { return WaitFinder(hosts).sorted(); }

}  // namespace openib::top
