#include "opal/mca/common/openib/host_log.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "btl_openib/base/signals.h"
#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/parameters.h"

namespace openib {
namespace {

// One write, so that lines from several ranks and threads do not mix.
void write_line(std::string_view origin, std::string_view text) {
    if (text.ends_with('\n')) text.remove_suffix(1);
    const std::string line = fmt::format("openib: {}: {}\n", origin, printable(text));
    for (std::string_view rest = line; !rest.empty();) {
        const ssize_t written = write(STDERR_FILENO, rest.data(), rest.size());
        if (written < 0 && errno != EINTR) return;
        if (written > 0) rest.remove_prefix(written);
    }
}

std::string text_or(const char* text, const char* fallback) {
    return text != nullptr ? text : fallback;
}

}  // namespace

HostLog::HostLog()
    : host_(printable(text_or(opal_process_info.nodename, "unknown host"))),
      self_(to_process_name(OPAL_PROC_MY_NAME)),
      tracing_(opal_btl_base_framework.framework_verbose > 0 ||
               ompi_mtl_base_framework.framework_verbose > 0 || verbose_was_requested()) {
    const int file = open(shared_file("").c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file >= 0) host_topics_.emplace(file, "open");
}

// Hosts may share the folder, and so may a job and those that it spawns.
std::string HostLog::shared_file(std::string_view suffix) const {
    const char* folder = opal_process_info.job_session_dir;
    return folder ? fmt::format("{}/openib-{}-{}{}", folder, host_, self_.job, suffix) : "";
}

void HostLog::report(std::string_view topic, std::string_view text) {
    if (first_on_host(topic)) {
        write_line(host_, text);
    } else {
        trace(text);
    }
}

void HostLog::trace(std::string_view text) {
    if (tracing_) print(text);
}

void HostLog::print(std::string_view text) const {
    write_line(fmt::format("{}: rank {}", host_, self_.rank), text);
}

void HostLog::announce(std::string_view text) const { write_line(host_, text); }

bool HostLog::first_on_host(std::string_view topic) {
    const std::lock_guard lock(mutex_);
    if (!reported_.emplace(topic).second) return false;
    const uint64_t hash = XXH3_64bits(topic.data(), topic.size());
    const SwallowedSignal file_size_limit(SIGXFSZ);
    if (!host_topics_ || write(host_topics_->fd(), &hash, sizeof hash) != sizeof hash) return true;
    const off_t end = lseek(host_topics_->fd(), 0, SEEK_CUR);
    std::vector<uint64_t> earlier(std::max<off_t>(end / off_t{sizeof hash} - 1, 0));
    return pread(host_topics_->fd(), earlier.data(), earlier.size() * sizeof hash, 0) < 0 ||
           std::ranges::find(earlier, hash) == earlier.end();
}

}  // namespace openib
