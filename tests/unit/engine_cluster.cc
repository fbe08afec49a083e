#include <dirent.h>
#include <dlfcn.h>
#include <sys/resource.h>

#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/parameter_values.h"
#include "tests/unit/engine_rig.h"

// The linker sends our getrlimit calls here. One process holds a whole cluster, so its engines must
// not plan for the memlock limit of whoever runs the tests.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __wrap_getrlimit(decltype(RLIMIT_MEMLOCK) resource, rlimit* limit) {
    if (resource != RLIMIT_MEMLOCK) return prlimit(0, resource, nullptr, limit);
    *limit = {RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

namespace openib::engine_test {
namespace {

size_t open_descriptors() {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/self/fd"), closedir);
    size_t count = 0;
    while (readdir(folder.get())) ++count;
    return count;
}

}  // namespace

std::vector<uint64_t> seeds(const char* variable, uint64_t usual) {
    const char* given = std::getenv(variable);
    const std::string text = given ? given : fmt::format("1-{}", usual);
    const std::vector<std::string_view> ends = split_fields(text, '-');
    const uint64_t last = parse_decimal(ends.back()).value_or(0);
    std::vector<uint64_t> all;
    for (uint64_t seed = parse_decimal(ends.front()).value_or(last + 1); seed <= last; ++seed)
        all.push_back(seed);
    EXPECT_FALSE(all.empty()) << variable << " must be a number or a range, such as 1-1000";
    return all;
}

bool on_connectx() { return dlsym(RTLD_DEFAULT, "softhca_settle") != nullptr; }

Config usual_config() {
    if (!kSimulated) return hasty_config();
    Config config;
    config.fabric.ignore_locality = true;
    config.wait_for_stopped = false;
    config.stripe_threshold = hasty_config().stripe_threshold;
    return config;
}

Config hasty_config() {
    Config config;
    if (const char* backend = std::getenv("OPENIB_TEST_BACKEND"))
        config.queue_pair.fastest_backend = read_backend(backend);
    config.fabric.ignore_locality = true;
    config.queue_pair.ack_timeout = 8;
    config.carriers.datagram_resend = 20ms;
    config.carriers.rdmacm_resolve_timeout = 500ms;
    config.link_timeout = 400ms;
    config.reconnect_timeout = 20s;
    config.wait_for_stopped = false;  // no launcher reports a node that has gone
    config.stripe_threshold = size_t{32} << 10;
    return config;
}

void Board::post(const std::string& key, Bytes value) {
    std::unique_lock hold(mutex_);
    const auto waiter = waiting_.extract(key);
    if (!waiter) return values_[key].push_back(std::move(value));
    hold.unlock();
    waiter.mapped()({std::move(value)});
}

void Board::await(const std::string& key, Waiter arrived) {
    std::unique_lock hold(mutex_);
    const auto found = values_.extract(key);
    if (!found) {
        waiting_[key] = std::move(arrived);
        return;
    }
    hold.unlock();
    arrived(std::move(found.mapped()));
}

size_t Board::look_ups_waiting() {
    const std::lock_guard hold(mutex_);
    return waiting_.size();
}

void Board::publish_card(unsigned rank, Bytes card) {
    const std::lock_guard hold(mutex_);
    cards_[rank] = std::move(card);
}

std::optional<Bytes> Board::card_of(unsigned rank) {
    const std::lock_guard hold(mutex_);
    const auto found = cards_.find(rank);
    return found == cards_.end() ? std::nullopt : std::optional(found->second);
}

void Board::edit_card(unsigned rank, const std::function<void(Bytes&)>& edit) {
    const std::lock_guard hold(mutex_);
    edit(cards_.at(rank));
}

Cluster::Cluster(Layout shape) : layout(std::move(shape)), descriptors_(open_descriptors()) {
    std::string profile = "version = 1\n";
    for (unsigned host = 0; host * layout.nodes_per_host < size(); ++host) {
        for (unsigned rail = 0; rail < layout.rails; ++rail) {
            profile += fmt::format("[device n{}r{}]\n{}\n", host, rail,
                                   layout.adapter ? layout.adapter(host, rail)
                                                  : layout.device + "\n[port 1]\n" + layout.port);
        }
    }
    softhca_use_fabric(nullptr);
    EXPECT_EQ(softhca_load_profile(profile.c_str()), 0);
    for (unsigned rank = 0; rank < size(); ++rank) nodes_.emplace_back(*this, rank);
}

Cluster::~Cluster() {
    softhca_clear_faults();
    softhca_set_hostile(0);
    {
        std::vector<std::jthread> closers;
        for (Node& node : nodes_) closers.emplace_back([&node] { node.close(); });
    }
    softhca_load_profile(nullptr);
    for (const char* kind :
         {"live_contexts", "live_qps", "live_cqs", "live_srqs", "live_mrs", "live_ahs"})
        EXPECT_EQ(softhca_counter(kind, nullptr, 0), 0) << kind;
    EXPECT_EQ(open_descriptors(), descriptors_);
}

uint64_t Cluster::total(uint64_t Counters::*counter) {
    uint64_t sum = 0;
    for (Node& node : nodes_) sum += node.counters().*counter;
    return sum;
}

int Cluster::step() {
    int events = 0;
    for (Node& node : nodes_) events += node.engine && node.in_mpi ? node.progress() : 0;
    return events;
}

testing::AssertionResult Cluster::run_until(const std::function<bool()>& done) {
    const Time deadline = Clock::now() + patience;
    for (unsigned idle = 0; !done();) {
        if (testing::Test::HasFailure() || Clock::now() > deadline)
            return testing::AssertionFailure() << describe();
        idle = step() == 0 ? idle + 1 : 0;
        if (idle > 2) std::this_thread::sleep_for(std::min(idle, 20U) * 50us);
    }
    return testing::AssertionSuccess();
}

bool Cluster::is_settled() const {
    return std::ranges::all_of(nodes_, [](const Node& node) {
        return node.operations_.empty() && node.expected_.empty();
    });
}

testing::AssertionResult Cluster::settle() {
    return run_until([this] { return is_settled(); });
}

void Cluster::run_for(Duration time) {
    const Time end = Clock::now() + time;
    run_until([end] { return Clock::now() >= end; });
}

std::string Cluster::describe() {
    std::string text;
    for (Node& node : nodes_) {
        text += fmt::format("\nrank {} has {} connections, and awaits {} transfers and", node.rank,
                            node.counters().connections, node.operations_.size());
        for (const auto& [from, queue] : node.expected_)
            text += fmt::format(" {} (from {})", queue.size(), from);
        text += " messages";
        for (const std::string& report : node.reports()) text += "\n  " + report;
    }
    return text;
}

}  // namespace openib::engine_test
