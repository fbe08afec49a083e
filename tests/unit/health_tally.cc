// What reaches stderr, of the events of one host's ranks.
#include <gtest/gtest.h>

#include <filesystem>
#include <future>

#include "btl_openib/base/report_list.h"
#include "btl_openib/health/journal.h"

#include <nlohmann/json.hpp>

#include "btl_openib/health/tally.h"

namespace openib::health {
namespace {

using namespace std::chrono_literals;

Event outage_towards(const std::string& host) {
    return {Kind::kOutage, {1, 0, "here", "mlx5_0:1"}, End{1, 9, host, "mlx5_1:1"}, "a cause", 2s};
}

TEST(HostTally, RanksShareTheFirstLineTheSumsAndTheTotal) {
    const std::string path = testing::TempDir() + "openib-tally-" + std::to_string(getpid());
    std::array<HostTally, 2> ranks{HostTally(path, 60s), HostTally(path, 60s)};
    unlink(path.c_str());
    const std::array events{outage_towards("there")};
    const Time start = Clock::now();
    Time next;
    EXPECT_EQ(ranks[0].add(events, start, next).size(), 1U);
    for (unsigned second = 0; second < 60; ++second)
        EXPECT_TRUE(ranks.at(second % 2).add(events, start + second * 1s, next).empty());
    EXPECT_EQ(next, start + 60s);
    EXPECT_NE(
        ranks[1].add({}, next, next).at(0).find(": 60 outages; on mlx5_0:1 to there mlx5_1:1 (60)"),
        std::string::npos);
    EXPECT_TRUE(ranks[0].add({}, start + 200s, next).empty());
    EXPECT_TRUE(ranks[0].leave(false).empty());
    EXPECT_NE(ranks[1].leave(false).at(0).find(": 61 outages"), std::string::npos);
}

TEST(HostTally, NamesStayText) {
    const std::string name = "a\"b\\\n\033[2J{}%s";
    const std::array events{outage_towards(name + std::string(400, '\xff'))};
    HostTally tally("", 60s);
    Time next;
    for (const std::string& line :
         {tally.add(events, Clock::now(), next).at(0), tally.leave(false).at(0)})
        EXPECT_EQ(line.find_first_of("\n\033"), std::string::npos) << line;
    const std::string json = to_json(events[0]);
    EXPECT_EQ(json.find('\n'), json.size() - 1);
    EXPECT_TRUE(nlohmann::json::parse(json)["remote"]["host"].get<std::string>().starts_with(name));
}

size_t count_threads() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
}

// The engine records under its data lock.
TEST(Journal, RecordingMakesNoThread) {
    ReportList log;
    std::promise<void> printed;
    std::once_flag once;
    const std::string tally = testing::TempDir() + "journal" + std::to_string(getpid());
    Journal journal({}, "alpha", tally,
                    [&](std::string_view) { std::call_once(once, [&] { printed.set_value(); }); });
    const size_t threads = count_threads();
    journal.record(outage_towards("beta"));
    EXPECT_LE(count_threads(), threads);
    journal.flush(log);
    EXPECT_EQ(printed.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
}

}  // namespace
}  // namespace openib::health
