#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "btl_openib/base/descriptor.h"
#include "btl_openib/base/host.h"

namespace openib {

// Writes "openib: HOST: text" to stderr. Construct it inside MPI_Init; use it from any thread.
class HostLog : public Log {
public:
    // Traces if btl_base_verbose, mtl_base_verbose or btl_openib_verbose asks for it.
    HostLog();

    void report(std::string_view topic, std::string_view text) override;
    bool tracing() const override { return tracing_; }
    void trace(std::string_view text) override;

    // Unconditionally, and with the rank.
    void print(std::string_view text) const;
    // The same, for the whole host.
    void announce(std::string_view text) const;

    const std::string& host() const { return host_; }
    // A file that the job's ranks on this host share and the launcher removes; empty if none can
    // be.
    std::string shared_file(std::string_view suffix) const;

private:
    bool first_on_host(std::string_view topic);

    std::string host_;
    // Each rank of the host appends a hash of what it reports. Held open, because the launcher may
    // remove its folder as soon as a rank dies.
    std::optional<Descriptor> host_topics_;
    ProcessName self_;
    bool tracing_;
    std::mutex mutex_;
    std::set<std::string, std::less<>> reported_;
};

}  // namespace openib
