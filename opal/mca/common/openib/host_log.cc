#include "opal/mca/common/openib/host_log.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>

#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/parameters.h"

namespace openib {
namespace {

// One write, so that lines from several ranks and threads do not mix.
void write_line(std::string_view origin, std::string_view text) {
    if (text.ends_with('\n')) text.remove_suffix(1);
    const std::string line = fmt::format("openib: {}: {}\n", origin, text);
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
    : host_(text_or(opal_process_info.nodename, "unknown host")),
      job_folder_(text_or(opal_process_info.job_session_dir, "")),
      self_(to_process_name(OPAL_PROC_MY_NAME)),
      tracing_(opal_btl_base_framework.framework_verbose > 0 ||
               ompi_mtl_base_framework.framework_verbose > 0 || verbose_was_requested()) {
    if (access(job_folder_.c_str(), W_OK) != 0) job_folder_.clear();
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

bool HostLog::first_on_host(std::string_view topic) {
    {
        const std::lock_guard lock(mutex_);
        if (!reported_.emplace(topic).second) return false;
    }
    if (job_folder_.empty()) return true;
    // Hosts may share the folder, and so may a job and those that it spawns.
    const std::string subject = fmt::format("{} {} {}", host_, self_.job, topic);
    const std::string marker =
        fmt::format("{}/openib-{:016x}", job_folder_, XXH3_64bits(subject.data(), subject.size()));
    const int file = open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    // A folder that has gone belongs to a job that is ending, after another rank's report.
    if (file < 0) return errno != EEXIST && errno != ENOENT;
    close(file);
    return true;
}

}  // namespace openib
