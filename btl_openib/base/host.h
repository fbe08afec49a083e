// What the engine asks of the program that embeds it.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace openib {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

struct ProcessName {
    uint32_t job = 0;
    uint32_t rank = 0;

    uint64_t key() const { return uint64_t{job} << 32 | rank; }
    static ProcessName from_key(uint64_t key) {
        return {static_cast<uint32_t>(key >> 32), static_cast<uint32_t>(key)};
    }
    bool operator==(const ProcessName&) const = default;
};

// The job's name service. Called from any thread.
class Directory {
public:
    virtual ~Directory() = default;

    virtual ProcessName self() const = 0;
    virtual uint32_t job_size() const = 0;
    // The job's processes on this host, which share its adapters.
    virtual uint32_t local_size() const = 0;

    virtual void publish_card(ByteView card) = 0;
    // Both may block for a bounded time. The second is for a process that may have closed its
    // engine and started another.
    virtual std::optional<Bytes> fetch_card(ProcessName process) = 0;
    virtual std::optional<Bytes> fetch_newest_card(ProcessName process) = 0;

    // Neither blocks. A key is awaited by one process, `to`, which awaits no other. Many may post
    // under it, and a value may be lost or repeated, or have been meant for an earlier engine.
    // `arrived` runs at most once, on any thread, with the values that it has taken away; that can
    // be after the engine has gone. It gets none if the look-up has failed.
    virtual void post(ProcessName to, const std::string& key, ByteView value) = 0;
    virtual void await(const std::string& key, std::function<void(std::vector<Bytes>)> arrived) = 0;
};

// Called from any thread, at times with the engine's lock held.
class Log {
public:
    virtual ~Log() = default;

    // For the user. Of the reports with one topic, a host prints the first.
    virtual void report(std::string_view topic, std::string_view text) = 0;
    // For btl_base_verbose.
    virtual bool tracing() const = 0;
    virtual void trace(std::string_view text) = 0;
};

}  // namespace openib
