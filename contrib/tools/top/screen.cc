#include "contrib/tools/top/screen.h"

#include <fmt/ranges.h>

#include <map>
#include <set>

#include "contrib/tools/top/format.h"

namespace openib::top {
namespace {

constexpr size_t kOverviewSentences = 4;

const Json& row_like(const Json& list, const Json& row, std::initializer_list<const char*> keys) {
    static const Json none;
    const auto found = std::find_if(list.begin(), list.end(), [&](const Json& other) {
        return std::ranges::all_of(
            keys, [&](const char* key) { return member(other, key) == member(row, key); });
    });
    return found == list.end() ? none : *found;
}

double sum_of(const Json& object, std::initializer_list<const char*> keys) {
    double sum = 0;
    for (const char* key : keys) sum += static_cast<double>(integer(object, key));
    return sum;
}

class Screen {
public:
    Screen(const Json& report, const Json& earlier, size_t width)
        : report_(report), earlier_(earlier), width_(width) {
        if (!earlier.is_null())
            seconds_ = report.at("uptime").get<double>() - earlier.at("uptime").get<double>();
    }

    std::vector<Line> draw(View view) && {
        const bool all = view == View::kEverything;
        const bool overview = view == View::kOverview;
        if (overview || all) each_host(&Screen::add_ports);
        if (overview || all || view == View::kWaits) add_waits(overview);
        if (overview || all || view == View::kEvents) add_events(overview);
        if (overview || all) each_host(&Screen::add_ranks);
        if (view == View::kPeers || all) each_host(&Screen::add_peers);
        return std::move(lines_);
    }

private:
    void each_host(void (Screen::*add)(const Json&, const Json&)) {
        for (const Json& host : rows(report_, "hosts"))
            (this->*add)(host, row_like(rows(earlier_, "hosts"), host, {"host"}));
    }

    void heading(std::string text) {
        if (!lines_.empty()) lines_.push_back({});
        lines_.push_back({std::move(text), Line::kHeading});
    }

    void sentence(std::string text, Line::Style style = Line::kPlain) {
        while (text.size() > width_) {
            const size_t space = text.rfind(' ', width_);
            if (space == std::string::npos || space <= text.find_first_not_of(' ')) break;
            lines_.push_back({text.substr(0, space), style});
            text = "    " + text.substr(space + 1);
        }
        lines_.push_back({std::move(text), style});
    }

    const char* per_second() const { return seconds_ > 0 ? "/s" : ""; }

    std::string flow(const Json& now, const Json& before,
                     std::initializer_list<const char*> keys) const {
        if (member(now, *keys.begin()).is_null()) return "-";
        if (seconds_ <= 0) return brief(sum_of(now, keys));
        if (before.is_null()) return "-";
        return brief(std::max(sum_of(now, keys) - sum_of(before, keys), 0.0) / seconds_);
    }

    struct PortUse {
        int64_t bytes = 0;
        int64_t links = 0;
        int64_t outages = 0;
        bool active = false;
    };

    static std::map<std::string, PortUse> use_of_ports(const Json& host) {
        std::map<std::string, PortUse> uses;
        for (const Json& port : rows(host, "ports"))
            uses[string(port, "name")].active = string(port, "state") == "active";
        for (const Json& rank : rows(host, "ranks")) {
            for (const Json& port : rows(rank, "ports")) {
                PortUse& use = uses[string(port, "name")];
                use.bytes += integer(port, "bytes") & (INT64_MAX >> 12);
                if (row_like(rows(host, "ports"), port, {"name"}).is_null())
                    use.active = member(port, "active") == true;
            }
            for (const Json& port : rows(rank, "outages"))
                uses[string(port, "port")].outages += integer(port, "count") & UINT32_MAX;
            for (const Json& peer : rows(rank, "peers")) {
                for (const Json& link : rows(peer, "links"))
                    if (string(link, "state") == "ready") ++uses[string(link, "port")].links;
            }
        }
        return uses;
    }

    void add_ports(const Json& host, const Json& earlier) {
        constexpr const char* kRow = "{:<20} {:<7} {:>5} {:>8} {:>8} {:>8} {:>6} {:>8}";
        const auto uses = use_of_ports(host);
        auto earlier_uses = use_of_ports(earlier);
        if (uses.empty()) return;
        const std::string per = per_second();
        heading(fmt::format(kRow, "PORT on " + shown(host, "host"), "STATE", "Gb/s", "OUT B" + per,
                            "IN B" + per, "BULK B" + per, "LINKS", "OUTAGES"));
        for (const auto& [name, use] : uses) {
            const Json key = {{"name", name}};
            const Json& port = row_like(rows(host, "ports"), key, {"name"});
            const Json& before = row_like(rows(earlier, "ports"), key, {"name"});
            const std::string state =
                port.is_null() ? (use.active ? "active" : "down") : shown(port, "state");
            lines_.push_back(
                {fmt::format(
                     kRow, printable(name), state,
                     port.is_null() ? "-" : fmt::format("{:g}", port.value("gigabits", 0.0)),
                     flow(port, before, {"sent_bytes"}), flow(port, before, {"received_bytes"}),
                     flow({{"bytes", use.bytes}}, {{"bytes", earlier_uses[name].bytes}}, {"bytes"}),
                     use.links, use.outages),
                 use.active && use.outages == 0 ? Line::kPlain : Line::kAlarm});
            add_errors(member(port, "errors"), member(before, "errors"));
        }
    }

    void add_errors(const Json& errors, const Json& earlier) {
        std::vector<std::string> parts;
        bool rising = false;
        for (const auto& [name, count] : errors.items()) {
            if (count == 0) continue;
            const int64_t now = integer(errors, name.c_str());
            const int64_t more = now - integer(earlier, name.c_str(), now);
            rising = rising || more > 0;
            parts.push_back(fmt::format("{}={}{}", printable(name), now,
                                        more > 0 ? fmt::format("(+{})", more) : ""));
        }
        if (parts.empty()) return;
        sentence(fmt::format("  errors: {}", fmt::join(parts, " ")),
                 rising ? Line::kAlarm : Line::kPlain);
    }

    void add_sentences(const char* title, const std::vector<Line>& sentences, bool only_a_few,
                       char key) {
        if (sentences.empty() && only_a_few) return;
        heading(title);
        const size_t count =
            only_a_few ? std::min(sentences.size(), kOverviewSentences) : sentences.size();
        for (size_t at = 0; at < count; ++at) sentence(sentences[at].text, sentences[at].style);
        if (sentences.empty()) sentence("none");
        if (count < sentences.size())
            sentence(fmt::format("and {} more; press {}", sentences.size() - count, key));
    }

    // A wait that has not lasted since the earlier look is only a message on its way.
    void add_waits(bool only_a_few) {
        std::set<std::string> lasting;
        std::set<int64_t> jobs;
        for (const Json& wait : rows(earlier_, "waits")) lasting.insert(wait.dump());
        for (const Json& wait : rows(report_, "waits")) jobs.insert(integer(wait, "job"));
        std::vector<Line> sentences;
        for (const Json& wait : rows(report_, "waits")) {
            if (!earlier_.is_null() && !lasting.contains(wait.dump())) continue;
            const std::string kind = string(wait, "kind");
            const bool grave =
                kind == "mismatch" || kind == "finalized" || kind == "cycle" || kind == "stopped";
            const std::string job =
                jobs.size() > 1 ? fmt::format("job {}: ", integer(wait, "job")) : "";
            sentences.push_back({job + string(wait, "text"), grave ? Line::kAlarm : Line::kPlain});
        }
        add_sentences("WAITS", sentences, only_a_few, 'w');
    }

    void add_events(bool only_a_few) {
        std::multimap<int64_t, std::string, std::greater<>> by_time;
        for (const Json& host : rows(report_, "hosts")) {
            for (const Json& rank : rows(host, "ranks")) {
                for (const Json& event : rows(rank, "events"))
                    by_time.emplace(integer(event, "unix_ms"), shown(event, "text"));
            }
        }
        std::vector<Line> sentences;
        for (const auto& [time, text] : by_time) {
            const time_t seconds = time / 1000;
            tm local{};
            localtime_r(&seconds, &local);
            sentences.push_back({fmt::format("{:02}:{:02}:{:02} {}", local.tm_hour, local.tm_min,
                                             local.tm_sec, text)});
        }
        add_sentences("EVENTS, newest first", sentences, only_a_few, 'e');
    }

    // Ranks differ when they have other peers.
    void add_transports(const Json& host, int64_t job) {
        std::map<std::string, int64_t> ranks_on;
        std::set<std::string> hints;
        for (const Json& rank : rows(host, "ranks")) {
            if (integer(rank, "job") != job || !rank.contains("transport")) continue;
            ++ranks_on[shown(member(rank, "transport"), "description")];
            hints.insert(shown(member(rank, "transport"), "hint"));
        }
        for (const auto& [transport, count] : ranks_on) {
            sentence("Transport: " + transport +
                     (ranks_on.size() == 1 ? "" : ", for " + counted(count, "rank")));
        }
        for (const std::string& hint : hints)
            if (!hint.empty()) sentence("Hint: " + hint);
    }

    void add_ranks(const Json& host, const Json& earlier) {
        constexpr const char* kRow =
            "{:>6} {:>7} {:<8} {:>7} {:>7} {:>5} {:>6} {:>6} {:>6} {:>6} {:>6}";
        const std::string per = per_second();
        std::optional<int64_t> job;
        for (const Json& rank : rows(host, "ranks")) {
            if (rank.contains("error")) {
                sentence(fmt::format("Process {} ({}) cannot be read: {}", integer(rank, "pid"),
                                     shown(rank, "command"), shown(rank, "error")),
                         Line::kAlarm);
                continue;
            }
            if (std::exchange(job, integer(rank, "job")) != integer(rank, "job")) {
                heading(fmt::format("JOB {} on {}: {}, {}, user {}", *job, shown(host, "host"),
                                    shown(rank, "command"), counted(integer(rank, "size"), "rank"),
                                    integer(rank, "uid")));
                add_transports(host, *job);
                lines_.push_back(
                    {fmt::format(kRow, "RANK", "PID", "STATE", "MSGS" + per, "BYTES" + per, "LINKS",
                                 "UNSENT", "RETRY", "STALLS", "OUTAGE", "PINNED"),
                     Line::kHeading});
            }
            const Json& now = member(rank, "counters");
            const Json& before =
                member(row_like(rows(earlier, "ranks"), rank, {"pid"}), "counters");
            double unsent = 0;
            for (const Json& peer : rows(rank, "peers")) unsent += sum_of(peer, {"unsent"});
            lines_.push_back(
                {fmt::format(
                     kRow, integer(rank, "rank"), integer(rank, "pid"), string(rank, "state"),
                     flow(now, before,
                          {"ring_messages", "send_messages", "datagram_messages", "put_messages",
                           "get_messages", "atomics"}),
                     flow(now, before,
                          {"ring_bytes", "send_bytes", "datagram_bytes", "put_bytes", "get_bytes"}),
                     integer(now, "connections"), brief(unsent),
                     brief(sum_of(now,
                                  {"replayed_messages", "reissued_transfers", "retransmissions"})),
                     brief(sum_of(now, {"credit_stalls"})),
                     brief(sum_of(member(rank, "health"), {"outage"})),
                     brief(sum_of(now, {"pinned_bytes"}))),
                 string(rank, "state") == "stopped" ? Line::kAlarm : Line::kPlain});
        }
        if (rows(host, "ranks").empty()) {
            heading("JOBS on " + shown(host, "host"));
            sentence("No process in view uses openib. Only root sees other users' jobs.");
        }
    }

    void add_peers(const Json& host, const Json& earlier) {
        constexpr const char* kRow =
            "{:>5} {:>5} {:<9.9} {:<9} {:>5} {:>5} {:>6} {:>5} {:>5} {:>4} {}";
        const std::string per = per_second();
        heading(fmt::format(kRow, "RANK", "PEER", "ON", "STATE", "OUT" + per, "IN" + per, "UNSENT",
                            "UNACK", "RETRY", "PARK", "LINKS"));
        for (const Json& rank : rows(host, "ranks")) {
            const Json& peers_before =
                rows(row_like(rows(earlier, "ranks"), rank, {"pid"}), "peers");
            for (const Json& peer : rows(rank, "peers")) {
                const Json& before = row_like(peers_before, peer, {"rank", "job"});
                std::vector<std::string> links;
                for (const Json& link : rows(peer, "links"))
                    links.push_back(shown(link, "port") + (string(link, "state") == "ready"
                                                               ? ""
                                                               : " " + shown(link, "state")));
                lines_.push_back({fmt::format(
                    kRow, integer(rank, "rank"), integer(peer, "rank"), shown(peer, "host"),
                    shown(peer, "state"), flow(peer, before, {"sent"}),
                    flow(peer, before, {"received"}), brief(sum_of(peer, {"unsent"})),
                    brief(sum_of(peer, {"unacknowledged"})),
                    brief(sum_of(peer, {"retransmissions"})), brief(sum_of(peer, {"parkings"})),
                    links.empty() ? "none" : links.front())});
                for (size_t more = 1; more < links.size(); ++more)
                    lines_.push_back(
                        {fmt::format(kRow, "", "", "", "", "", "", "", "", "", "", links[more])});
            }
            if (const int64_t more = integer(rank, "peers_omitted"))
                sentence(
                    fmt::format("{:>6} has {} more; raise --rows", integer(rank, "rank"), more));
        }
    }

    const Json& report_;
    const Json& earlier_;
    const size_t width_;
    double seconds_ = 0;
    std::vector<Line> lines_;
};

}  // namespace

std::vector<Line> draw(const Json& report, const Json& earlier, View view, size_t width) {
    return Screen(report, earlier, width).draw(view);
}

}  // namespace openib::top
