#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "contrib/softhca/process.h"
#include "contrib/softhca/text.h"

namespace softhca {
namespace {

std::string line_of(nlohmann::json record, Counters& counters, bool (*is_kept)(Counter)) {
    for (size_t i = 0; i < kCounterNames.size(); ++i) {
        if (!is_kept(static_cast<Counter>(i))) continue;
        record[std::string(kCounterNames[i])] = counters[static_cast<Counter>(i)].load();
    }
    return record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace

void write_stats() {
    Process& state = process();
    const std::lock_guard guard(state.mutex);
    const char* path = std::getenv("SOFTHCA_STATS");  // NOLINT(concurrency-mt-unsafe)
    if (state.contexts_opened == 0 || path == nullptr) return;

    utsname system{};
    uname(&system);
    nlohmann::json record{
        {"scope", "process"}, {"host", system.nodename}, {"pid", getpid()}, {"rank", state.rank}};
    std::string lines = line_of(record, process_counters, [](Counter) { return true; });
    record["scope"] = "device";
    for (auto& [device, counters] : state.device_counters) {
        record["device"] = device;
        lines += line_of(record, counters, is_per_device);
    }
    record["scope"] = "port";
    for (auto& [port, counters] : state.port_counters) {
        record["device"] = port.first;
        record["port"] = port.second;
        lines += line_of(record, counters, is_per_port);
    }

    // One appending write, so that the lines of different processes do not mix.
    const int fd = std::string_view(path) == "-"
                       ? dup(STDERR_FILENO)
                       : open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd < 0 || write(fd, lines.data(), lines.size()) < 0) {
        const std::string reason = std::generic_category().message(errno);
        warn("cannot write SOFTHCA_STATS " + quote(path) + ": " + reason);
    }
    if (fd >= 0) close(fd);
}

}  // namespace softhca
