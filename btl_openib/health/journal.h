// The account of link health: gives each event to stderr, syslog, a file and openib_top.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "btl_openib/base/host.h"
#include "btl_openib/health/journal_config.h"
#include "btl_openib/health/tally.h"
#include "btl_openib/status/board.h"

namespace openib::health {

// Thread safe. It has a thread from the first flush() on, because every destination can block.
class Journal {
public:
    using Print = std::function<void(std::string_view)>;

    // The job's processes on this host give the same `tally_path`.
    Journal(const JournalConfig& config, const std::string& host, const std::string& tally_path,
            Print print);
    Journal(const Journal&) = delete;
    Journal& operator=(const Journal&) = delete;
    ~Journal() { close(false); }

    // Does not block. The event is written out once flush() has been called.
    void record(Event event);
    // May block, to make the thread. If that fails, a later call or close() sees to the events.
    void flush(Log& log);
    // Writes out what is left. Later events reach only openib_top.
    void close(bool aborting);

    status::Entries status_entries() const;

private:
    struct Recent {
        int64_t unix_ms;
        status::Text<376> text;
    };
    struct PortOutages {
        status::Name port;
        uint64_t count;
    };

    void show(const Event& event);
    bool is_closed();
    void serve();
    Time write_out(const std::vector<Event>& events);
    void append_to_file(const std::vector<Event>& events);
    void complain_of_file();

    const JournalConfig config_;
    const std::string path_;
    const Print print_;
    HostTally tally_;
    bool has_complained_ = false;

    std::mutex mutex_;
    std::condition_variable arrival_;
    std::vector<Event> waiting_;
    uint64_t dropped_ = 0;
    bool closed_ = false;
    std::mutex thread_mutex_;  // record() never waits for it
    std::thread thread_;

    std::array<uint64_t, kKindNames.size()> counts_{};
    status::Rows<Recent> recent_;
    status::Rows<PortOutages> outages_;
};

}  // namespace openib::health
