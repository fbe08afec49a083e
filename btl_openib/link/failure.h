// Why a link, or an attempt at one, ended.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace openib {

enum class Cause : uint8_t {
    kClosed,         // on purpose, at this end
    kEvicted,        // by agreement, with nothing of ours in flight
    kPeerClosed,     // the peer saw the failure, and reports it
    kFlushed,        // requests came back undone, or were refused; a better cause may follow
    kBroken,         // a failed completion, post or verb, or an event of the queue pair
    kInlineIgnored,  // the adapter read an inline request's bytes by their key
    kTimeout,
    kPortDown,
    kAddressChanged,
    kAdapterFailed,
    kNoAnswer,    // to the handshake
    kForbidden,   // see kChangedCredentials
    kLimit,       // of this host: locked memory, queue pairs or regions
    kPeerLimit,   // the same at the peer
    kBadRequest,  // the adapter blames the request, so the same path would fail it again
    kProtocol,    // the peer sent what no correct peer sends
};

// What EACCES from a verb means once the device is open. No other path would do better.
inline constexpr const char* kChangedCredentials =
    "Permission denied: the kernel takes no verbs from a process that has called setuid, setgid or "
    "the like since MPI_Init, even to no effect. Call them before MPI_Init";

struct Failure {
    Cause cause = Cause::kClosed;
    std::string detail{};

    // Something went wrong, and this end is the one to say so.
    bool is_fault() const { return cause >= Cause::kFlushed; }
    bool blames_path() const { return is_fault() && cause != Cause::kInlineIgnored && !is_limit(); }
    bool is_limit() const { return cause == Cause::kLimit || cause == Cause::kPeerLimit; }
    bool is_fatal() const { return cause >= Cause::kBadRequest; }

    std::string text() const {
        switch (cause) {
            case Cause::kPeerClosed:
                return "the peer closed it after a failure";
            case Cause::kFlushed:
                return "the connection broke (" +
                       (detail.empty() ? "requests were flushed" : detail) + ")";
            case Cause::kPortDown:
                return "the port went down";
            case Cause::kAddressChanged:
                return "the port's address or partition changed";
            case Cause::kAdapterFailed:
                return "the adapter failed (" + detail + ")";
            case Cause::kNoAnswer:
                return "no answer to the handshake";
            case Cause::kPeerLimit:
                return "the peer's host has no locked memory or queue pair left for it";
            default:
                return detail;
        }
    }
};

// Runs a call that makes or connects a queue pair, and gives what it threw.
std::optional<Failure> failure_of(const std::function<void()>& call);

}  // namespace openib
