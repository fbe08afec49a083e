#include "contrib/tools/top/prometheus.h"

#include <fmt/format.h>

#include <map>

#include "btl_openib/base/counters.h"

namespace openib::top {
namespace {

std::string label_of(const char* name, const std::string& value) {
    std::string text = fmt::format("{}=\"", name);
    for (const char letter : value) {
        if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
        text += letter == '\n' ? 'n' : letter;
    }
    return text + '"';
}

class Metrics {
public:
    // A name that ends in _total is a counter's. A series that is given twice keeps its first
    // value.
    void add(const std::string& name, const char* help, const std::string& labels,
             const Json& value) {
        if (!value.is_number()) return;
        Family& family = families_["openib_" + name];
        family.help = help;
        family.series.emplace(labels, value.dump());
    }

    std::string text() const {
        std::string text;
        for (const auto& [name, family] : families_) {
            text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, family.help,
                                name.ends_with("_total") ? "counter" : "gauge");
            for (const auto& [labels, value] : family.series)
                text += fmt::format("{}{{{}}} {}\n", name, labels, value);
        }
        return text;
    }

private:
    struct Family {
        const char* help = "";
        std::map<std::string, std::string> series;
    };
    std::map<std::string, Family> families_;
};

void add_port(Metrics& metrics, const std::string& host, const Json& port) {
    const std::string labels = host + "," + label_of("port", string(port, "name"));
    metrics.add("port_active", "Whether the port is active", labels,
                int{string(port, "state") == "active"});
    metrics.add("port_sent_bytes_total", "Bytes that the port has sent, for anyone", labels,
                member(port, "sent_bytes"));
    metrics.add("port_received_bytes_total", "Bytes that the port has received, for anyone", labels,
                member(port, "received_bytes"));
    for (const auto& [name, count] : member(port, "errors").items()) {
        metrics.add("port_errors_total", "The port's own error counters",
                    labels + "," + label_of("counter", name), count);
    }
}

// Prometheus keeps the label `job` for itself.
void add_rank(Metrics& metrics, const std::string& host, const Json& rank) {
    const std::string labels =
        fmt::format(R"({},uid="{}",mpi_job="{}",rank="{}")", host, integer(rank, "uid"),
                    integer(rank, "job"), integer(rank, "rank"));
    metrics.add("stopped", "Whether the rank is stopped, as in a debugger", labels,
                int{string(rank, "state") == "stopped"});
    if (const Json& transport = member(rank, "transport"); !transport.is_null()) {
        std::string names = labels;
        for (const char* key : {"layer", "pml", "mtl", "other_btls"})
            names += "," + label_of(key, string(transport, key));
        metrics.add("transport_info", "What carries the rank's messages", names, 1);
    }
    for (const CounterField& field : kCounterFields) {
        metrics.add(fmt::format("{}{}", field.name, field.is_level ? "" : "_total"),
                    field.description, labels, member(member(rank, "counters"), field.name));
    }
    for (const auto& [kind, count] : member(rank, "health").items()) {
        metrics.add("health_events_total", "Events in the account of link health",
                    labels + "," + label_of("event", kind), count);
    }
    for (const char* queue : {"unsent", "unacknowledged"}) {
        int64_t sum = 0;
        for (const Json& peer : rows(rank, "peers")) sum += integer(peer, queue) & UINT32_MAX;
        metrics.add("waiting_messages", "Messages in each of the rank's queues",
                    labels + "," + label_of("queue", queue), sum);
    }
    for (const std::string queue : {"posted", "unexpected"}) {
        if (!rank.contains(queue)) continue;
        metrics.add("waiting_messages", "Messages in each of the rank's queues",
                    labels + "," + label_of("queue", queue),
                    rows(rank, queue.c_str()).size() + integer(rank, (queue + "_omitted").c_str()));
    }
}

}  // namespace

std::string format_prometheus(const Json& report) {
    Metrics metrics;
    for (const Json& host : rows(report, "hosts")) {
        const std::string label = label_of("host", string(host, "host"));
        size_t unreadable = 0;
        for (const Json& port : rows(host, "ports")) add_port(metrics, label, port);
        for (const Json& rank : rows(host, "ranks")) {
            if (rank.contains("error")) {
                ++unreadable;
            } else {
                add_rank(metrics, label, rank);
            }
        }
        metrics.add("ranks", "Processes that use openib", label, rows(host, "ranks").size());
        metrics.add("unreadable_ranks", "Those of them that could not be read", label, unreadable);
    }
    return metrics.text();
}

}  // namespace openib::top
