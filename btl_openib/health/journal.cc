#include "btl_openib/health/journal.h"

#include <fmt/format.h>
#include <syslog.h>

#include <filesystem>
#include <utility>

#include "btl_openib/base/signals.h"
#include "btl_openib/base/text.h"
#include "btl_openib/base/thread.h"

namespace openib::health {
namespace {

constexpr size_t kMostWaiting = 16384;
constexpr size_t kMostRecent = 32;

std::string expand_path(std::string_view pattern, std::string host) {
    std::ranges::replace(host, '/', '_');
    std::string path;
    while (!pattern.empty()) {
        const bool is_host = pattern.starts_with("%h");
        const bool is_user = pattern.starts_with("%u");
        path += is_host ? host : is_user ? std::to_string(getuid()) : std::string(1, pattern[0]);
        pattern.remove_prefix(is_host || is_user ? 2 : 1);
    }
    // The program may change its directory before the first event.
    std::error_code ignored;
    return path.empty() ? path : std::filesystem::absolute(path, ignored).string();
}

bool can_append_to(const std::filesystem::path& path) {
    if (access(path.c_str(), W_OK) == 0) return true;
    return errno == ENOENT && access(path.parent_path().c_str(), W_OK) == 0;
}

}  // namespace

Journal::Journal(const JournalConfig& config, const std::string& host,
                 const std::string& tally_path, Print print)
    : config_(config),
      path_(expand_path(config.file, host)),
      print_(std::move(print)),
      tally_(tally_path, config.interval) {
    if (tally_.is_first() && !path_.empty() && !can_append_to(path_)) complain_of_file();
}

void Journal::record(Event event) {
    const std::lock_guard lock(mutex_);
    show(event);
    if (closed_) return;
    if (waiting_.size() < kMostWaiting) {
        waiting_.push_back(std::move(event));
    } else {
        ++dropped_;
    }
}

void Journal::flush(Log& log) {
    const std::lock_guard lock(thread_mutex_);
    arrival_.notify_one();
    if (thread_.joinable() || is_closed()) return;
    try {
        thread_ = start_thread("openib-health", log, [this] { serve(); });
    } catch (const std::system_error& error) {
        log.trace(fmt::format("the account of link health has no thread yet: {}", error.what()));
    }
}

bool Journal::is_closed() {
    const std::lock_guard lock(mutex_);
    return closed_;
}

void Journal::show(const Event& event) {
    ++counts_.at(static_cast<size_t>(event.kind));
    if (recent_.size() == kMostRecent) recent_.edit([](auto& all) { all.erase(all.begin()); });
    recent_.push_back(
        {event.time.time_since_epoch() / std::chrono::milliseconds(1), {describe(event)}});
    if (event.kind != Kind::kOutage) return;
    const status::Name port(event.local.port);
    auto* known = std::ranges::find(outages_, port, &PortOutages::port);
    ++(known != outages_.end() ? *known : outages_.push_back({port, 0})).count;
}

void Journal::serve() {
    std::unique_lock lock(mutex_);
    while (!closed_) {
        const std::vector<Event> events = std::exchange(waiting_, {});
        lock.unlock();
        const Time next = std::min(write_out(events), Clock::now() + std::chrono::hours(24));
        lock.lock();
        arrival_.wait_until(lock, next, [this] { return closed_ || !waiting_.empty(); });
    }
}

void Journal::close(bool aborting) {
    {
        const std::lock_guard lock(mutex_);
        if (std::exchange(closed_, true)) return;
    }
    const std::lock_guard lock(thread_mutex_);
    arrival_.notify_one();
    if (thread_.joinable()) thread_.join();
    if (!waiting_.empty()) write_out(waiting_);
    if (dropped_ != 0) {
        print_(
            fmt::format("link health: {} events came faster than they could be written, and "
                        "are not in the total.",
                        dropped_));
    }
    for (const std::string& line : tally_.leave(aborting)) print_(line);
}

Time Journal::write_out(const std::vector<Event>& events) {
    Time next;
    for (const std::string& line : tally_.add(events, Clock::now(), next)) print_(line);
    if (!path_.empty() && !events.empty()) append_to_file(events);
    if (!config_.syslog) return next;
    for (const Event& event : events) {
        const bool is_good = event.kind == Kind::kRecovery || event.kind == Kind::kRailBack ||
                             event.kind == Kind::kPortUp;
        syslog(LOG_USER | (is_good ? LOG_NOTICE : LOG_WARNING), "openib: job %u: %s",
               event.local.job, describe(event).c_str());
    }
    return next;
}

// Opened each time, so that it can be rotated; one write, so that the ranks' lines do not mix.
void Journal::append_to_file(const std::vector<Event>& events) {
    std::string lines;
    for (const Event& event : events) lines += to_json(event);
    const int file =
        open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (file < 0) return complain_of_file();
    const Descriptor guard(file, "open");
    const SwallowedSignal file_size_limit(SIGXFSZ);
    errno = ENOSPC;  // a short write sets none
    if (write(file, lines.data(), lines.size()) != std::ssize(lines)) complain_of_file();
}

void Journal::complain_of_file() {
    const std::string cause = std::generic_category().message(errno);
    if (std::exchange(has_complained_, true) || !tally_.is_first()) return;
    print_(fmt::format("cannot write to {} (btl_openib_health_file): {}.", quote(path_), cause));
}

status::Entries Journal::status_entries() const {
    using status::kRow;
    status::Entries counts;
    for (size_t kind = 0; kind < counts_.size(); ++kind)
        counts.push_back(number(kKindNames.at(kind), status::place_of(counts_.at(kind))));
    return {
        object("health", kRow<Journal>, counts),
        table("events", each(status::place_of(recent_)),
              {number("unix_ms", kRow<Recent> / &Recent::unix_ms),
               text("text", kRow<Recent> / &Recent::text)}),
        table("outages", each(status::place_of(outages_)),
              {text("port", kRow<PortOutages> / &PortOutages::port),
               number("count", kRow<PortOutages> / &PortOutages::count)}),
    };
}

}  // namespace openib::health
