// The connection to one process, and that process's credit. A job may have 100,000 of them, so
// state that only some need is kept elsewhere.
#pragma once

#include <array>
#include <set>

#include "btl_openib/api/presence.h"
#include "btl_openib/base/host.h"
#include "btl_openib/match/requests.h"
#include "btl_openib/path/transfer.h"

namespace openib {
class Peer;
}

namespace openib::match {

struct RendezvousReceive;

// What a peer needs to read an extent.
struct Key {
    size_t size = 0;
    alignas(8) std::array<std::byte, kMaxKeySize> bytes{};
};

// The protocol sets `run`, `local`, `background`, `into_gpu`, `size` and `remote_address`.
struct Read : Transfer {
    bool into_gpu = false;
    Key remote_key;
    RendezvousReceive* rendezvous = nullptr;
    void* handle = nullptr;  // the endpoint's
};

// What a new endpoint's `credit` and `until_refund` start at.
struct InitialCredit {
    int64_t credit;
    int64_t until_refund;
};

// It carries messages reliably and in order. No call calls back; completions run later, without
// the matching lock.
class Endpoint {
public:
    enum class Sent : uint8_t { kDone, kHeldBack, kLost };
    enum class ReadStatus : uint8_t { kStarted, kDone, kRefused };

    Endpoint(InitialCredit initial, size_t eager_limit, size_t fragment_size)
        : credit(initial.credit),
          until_refund(initial.until_refund),
          eager_limit(eager_limit),
          fragment_size(fragment_size) {}
    Endpoint(const Endpoint&) = delete;
    Endpoint& operator=(const Endpoint&) = delete;
    virtual ~Endpoint() = default;

    virtual ProcessName process() const = 0;

    // The sends are called under the matching lock.

    // Copies and sends `header` and up to `size` bytes of `payload`, which may be null if that is
    // 0. `local_completion` runs only after kHeldBack; without one, the result is never kHeldBack.
    virtual Sent send(Opcode opcode, ByteView header, const Payload* payload, size_t size,
                      Completion* local_completion) = 0;
    // A cheaper way to send a kEager message. False, with nothing sent, if it would be held back.
    virtual bool try_send(const Origin& origin, int32_t tag, ByteView data) = 0;
    // Sends a kData message. After kHeldBack, no further one may follow until `resume` has run.
    virtual Sent send_data(const Payload& payload, size_t size, Completion& resume) {
        return send(Opcode::kData, {}, &payload, size, &resume);
    }
    // After kDone from that: true if the message waits in memory of the endpoint's, which then
    // counts as kHeldBack.
    virtual bool hold_back_if_waiting(Completion& /*resume*/) { return false; }
    // Whether kData messages arrive even if their sender never polls again. Both ends give the same
    // answer.
    virtual bool delivers_data_unattended() const { return true; }
    template <class Plain>
    void send_control(Opcode opcode, const Plain& message) {
        send(opcode, bytes_of(message), nullptr, 0, nullptr);
    }

    // Also under the lock.
    virtual Presence presence() { return Presence::kPresent; }

    // Has the peer look at what has been sent, even if it is outside MPI. Also under the lock.
    virtual void wake() {}
    // The same within milliseconds, and once for all that is sent meanwhile.
    virtual void wake_soon() {}
    // Whether the peer is likely to see a message of this size without that. Beside the time of a
    // huge one, a wake costs nothing.
    bool is_expected_to_poll(size_t size) const { return polls && size < size_t{16} << 20; }

    // The rest may take long, and are called without the lock, from several threads at once.

    // Lets the peer read these bytes until withdraw(handle). False if it should pull them instead.
    virtual bool expose(const std::byte* bytes, size_t size, Key& key, void*& handle) = 0;
    virtual bool expose_gpu(const std::byte* /*bytes*/, size_t /*size*/, Key& /*key*/,
                            void*& /*handle*/) {
        return false;
    }
    virtual void withdraw(void* handle) = 0;
    // After kStarted, `read.run` follows, and must call end_read.
    virtual ReadStatus read(Read& read) = 0;
    virtual void end_read(Read& read) = 0;

    Peer* peer = nullptr;   // set if the engine carries it
    size_t ring_limit = 0;  // a smaller eager message fits the engine's ring
    int64_t credit;         // how much more we may send eagerly
    int64_t until_refund;   // below 0, it is time to send the peer's credit back
    const size_t eager_limit;
    const uint32_t fragment_size : 31;
    uint32_t polls : 1 = 0;  // as it has last said, with kReceiverPolls
    uint32_t granted = 0;    // credit that the peer has from us beyond its even share
};

// Every endpoint that has no engine peer is one of these, which is how openib_top finds its name.
class NamedEndpoint : public Endpoint {
public:
    NamedEndpoint(ProcessName name, InitialCredit initial, size_t eager_limit, size_t fragment_size)
        : Endpoint(initial, eager_limit, fragment_size), name(name) {}

    ProcessName process() const override { return name; }

    const ProcessName name;
};

using EndpointSet = std::set<const Endpoint*>;

}  // namespace openib::match
