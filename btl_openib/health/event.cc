#include "btl_openib/health/event.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "btl_openib/base/text.h"

namespace openib::health {
namespace {

std::string name_end(const End& end, uint32_t own_job) {
    std::string text = fmt::format("rank {}", end.rank);
    if (end.job != own_job) text += fmt::format(" of job {:#x}", end.job);
    if (!end.host.empty()) text += " on " + printable(end.host);
    if (!end.port.empty()) text += " (" + printable(end.port) + ")";
    return text;
}

nlohmann::ordered_json json_of(const End& end) {
    return {{"job", end.job}, {"rank", end.rank}, {"host", end.host}, {"port", end.port}};
}

}  // namespace

std::string name_both_ends(const Event& event) {
    return name_end(event.local, event.local.job) + " and " +
           (event.remote ? name_end(*event.remote, event.local.job) : "");
}

std::string describe(const Event& event) {
    const std::string local = name_end(event.local, event.local.job);
    const std::string remote = event.remote ? name_end(*event.remote, event.local.job) : "";
    const std::string ends = name_both_ends(event);
    const std::string port = printable(event.local.port + " on " + event.local.host);
    const std::string cause = printable(event.cause);
    const double pause = std::chrono::duration<double>(event.pause).count();
    switch (event.kind) {
        case Kind::kOutage:
            return fmt::format("the link between {} failed: {}.", ends, cause);
        case Kind::kRecovery:
            return fmt::format(
                "recovered the connection between {} after {:.2f} s: {}. No data was lost.", ends,
                pause, cause);
        case Kind::kDeadRail:
            return fmt::format(
                "the rail between {} is dead: {}. Find the bad port with openib_perftest --pairs, "
                "and mend it or leave it out with btl_openib_if_exclude.",
                ends, cause);
        case Kind::kSlowRail:
            return fmt::format("the rail between {} is degraded: {}.", ends, cause);
        case Kind::kRailBack:
            return fmt::format("the rail between {} works again after {:.2f} s.", ends, pause);
        case Kind::kPortDown:
            return fmt::format("port {} is down: {}.", port, cause);
        case Kind::kPortUp:
            return fmt::format("port {} is up again after {:.2f} s: {}.", port, pause, cause);
        case Kind::kPeerStopped:
            return fmt::format(
                "{} goes on waiting for {}, which seems to be stopped: for {:.0f} s, {}.", local,
                remote, pause, cause);
        case Kind::kLoss:
            break;
    }
    return fmt::format("lost the connection between {}: {}.", ends, cause);
}

std::string to_json(const Event& event) {
    const nlohmann::ordered_json json = {
        {"time", format_time(event.time)},
        {"event", kKindNames.at(static_cast<size_t>(event.kind))},
        {"local", json_of(event.local)},
        {"remote", event.remote ? json_of(*event.remote) : nlohmann::ordered_json()},
        {"cause", event.cause},
        {"pause_s", std::chrono::duration<double>(event.pause).count()},
    };
    return json.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

std::string format_time(std::chrono::system_clock::time_point time) {
    const time_t seconds = std::chrono::system_clock::to_time_t(time);
    tm local{};
    localtime_r(&seconds, &local);
    std::array<char, 32> date{};
    strftime(date.data(), date.size(), "%FT%T", &local);
    const long zone = std::abs(local.tm_gmtoff) / 60;
    return fmt::format("{}.{:03}{}{:02}:{:02}", date.data(),
                       time.time_since_epoch() / std::chrono::milliseconds(1) % 1000,
                       local.tm_gmtoff < 0 ? '-' : '+', zone / 60, zone % 60);
}

}  // namespace openib::health
