#include "btl_openib/health/tally.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <bitset>
#include <thread>

#include "btl_openib/base/signals.h"
#include "btl_openib/base/text.h"

namespace openib::health {
namespace {

constexpr size_t kKinds = kKindNames.size();
constexpr std::array<std::array<const char*, 2>, kKinds> kNouns{{
    {"outage", "outages"},
    {"recovery", "recoveries"},
    {"dead rail", "dead rails"},
    {"degraded rail", "degraded rails"},
    {"rail back in use", "rails back in use"},
    {"port gone down", "ports gone down"},
    {"port back up", "ports back up"},
    {"wait for a stopped rank", "waits for a stopped rank"},
    {"lost connection", "lost connections"},
}};

int open_tally(const std::string& path) {
    const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    return file >= 0 ? file : memfd_create("openib-health", MFD_CLOEXEC);
}

}  // namespace

struct HostTally::Sum {
    struct Path {
        std::array<char, 160> name;
        uint64_t faults;
    };

    bool empty() const { return counts == decltype(counts){}; }

    // A stopped rank and a lost peer have had their own message, and are no news at the end.
    bool concerns_the_fabric() const {
        auto others = counts;
        for (const Kind kind : {Kind::kPeerStopped, Kind::kLoss})
            others.at(static_cast<size_t>(kind)) = 0;
        return others != decltype(counts){};
    }

    void add(const Event& event) {
        if (empty()) since = event.time;
        ++counts.at(static_cast<size_t>(event.kind));
        if (event.kind == Kind::kRecovery) longest_pause = std::max(longest_pause, event.pause);
        if (event.remote && (event.kind == Kind::kOutage || event.kind == Kind::kDeadRail ||
                             event.kind == Kind::kSlowRail)) {
            add_fault(printable(fmt::format("{} to {} {}", event.local.port, event.remote->host,
                                            event.remote->port)));
        }
    }

    void add_fault(const std::string& text) {
        decltype(Path::name) name{};
        text.copy(name.data(), name.size() - 1);
        for (Path& path : paths) {
            if (path.faults != 0 && path.name != name) continue;
            path = {name, path.faults + 1};
            return;
        }
        ++other_faults;
    }

    std::string text() const {
        std::vector<std::string> parts;
        for (size_t kind = 0; kind < kKinds; ++kind) {
            if (const uint64_t count = counts.at(kind))
                parts.push_back(fmt::format("{} {}", count, kNouns.at(kind).at(count != 1)));
        }
        std::string text = fmt::format("since {}: {}", format_time(since), fmt::join(parts, ", "));
        if (longest_pause != Duration{}) {
            text += fmt::format("; longest pause {:.2f} s",
                                std::chrono::duration<double>(longest_pause).count());
        }
        parts.clear();
        for (const Path& path : paths) {
            if (path.faults == 0) continue;
            parts.push_back(
                fmt::format("{:.{}} ({})", path.name.data(), path.name.size() - 1, path.faults));
        }
        if (other_faults != 0) parts.push_back(fmt::format("others ({})", other_faults));
        if (!parts.empty()) text += fmt::format("; on {}", fmt::join(parts, ", "));
        return text + ".";
    }

    std::array<uint64_t, kKinds> counts;
    std::chrono::system_clock::time_point since;
    Duration longest_pause;
    std::array<Path, 4> paths;
    uint64_t other_faults;
};

// The file's contents. An empty file is all zeros.
struct HostTally::Shared {
    uint32_t processes;
    std::bitset<kKinds> told;
    Time told_at;
    Sum untold;
    Sum total;
};

HostTally::HostTally(const std::string& path, Duration interval)
    : file_(open_tally(path), "memfd_create"), interval_(interval) {
    update([&](Shared& shared) { is_first_ = shared.processes++ == 0; });
}

// A rank may be stopped while it has the lock. A miscount is better than waiting for it.
void HostTally::update(const std::function<void(Shared&)>& change) {
    const Time deadline = Clock::now() + std::chrono::seconds(2);
    while (flock(file_.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           Clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    Shared shared{};
    if (pread(file_.fd(), &shared, sizeof shared, 0) != sizeof shared) shared = {};
    change(shared);
    const SwallowedSignal file_size_limit(SIGXFSZ);
    [[maybe_unused]] const ssize_t written = pwrite(file_.fd(), &shared, sizeof shared, 0);
    flock(file_.fd(), LOCK_UN);
}

HostTally::Lines HostTally::add(std::span<const Event> events, Time now, Time& next) {
    Lines lines;
    update([&](Shared& shared) {
        for (const Event& event : events) {
            const auto kind = static_cast<size_t>(event.kind);
            shared.total.add(event);
            if (event.kind == Kind::kLoss) continue;  // the engine reports it, with the remedy
            if (shared.told[kind]) {
                shared.untold.add(event);
                continue;
            }
            lines.push_back(fmt::format("{}: {}", format_time(event.time), describe(event)));
            shared.told.set(kind);
            shared.told_at = now;
        }
        if (!shared.untold.empty() && now >= shared.told_at + interval_) {
            lines.push_back("link health, further events " + shared.untold.text());
            shared.untold = {};
            shared.told_at = now;
        }
        next = shared.untold.empty() ? Time::max() : shared.told_at + interval_;
    });
    return lines;
}

HostTally::Lines HostTally::leave(bool aborting) {
    Lines lines;
    update([&](Shared& shared) {
        shared.processes -= shared.processes != 0;
        if (shared.processes != 0 && !aborting) return;
        if (shared.total.concerns_the_fabric())
            lines.push_back("link health, total " + shared.total.text());
        shared.untold = shared.total = {};
    });
    return lines;
}

}  // namespace openib::health
