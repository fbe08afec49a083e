// The way to one process, and what the protocol remembers about that process.
#pragma once

#include <array>
#include <map>

#include "btl_openib/base/host.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/match/requests.h"
#include "btl_openib/rma/transfer.h"

namespace openib {
struct Peer;
}

namespace openib::match {

class Protocol;
struct Inflow;

// What a peer needs to read an extent.
struct Key {
    size_t size = 0;
    alignas(8) std::array<std::byte, kMaxKeySize> bytes{};
};

// The protocol sets `run`, `local`, `size` and `remote_address`.
struct Read : Transfer {
    Key remote_key;
    Inflow* inflow = nullptr;
    void* handle = nullptr;  // the route's
};

// It carries messages reliably and in order, and lasts as long as the protocol. Calls come under
// the protocol's lock and do not call back; completions run later, without that lock.
class Route {
public:
    enum class Sent : uint8_t { kDone, kHeldBack, kLost };
    enum class Reading : uint8_t { kStarted, kDone, kRefused };

    Route(Protocol& protocol, size_t eager_limit, size_t fragment_size);
    Route(const Route&) = delete;
    Route& operator=(const Route&) = delete;
    virtual ~Route() = default;

    // Sends `header` and up to `size` bytes of `source`, which may be null if that is 0. It copies
    // them. `departure` runs only after kHeldBack; without one, the result is never kHeldBack.
    virtual Sent send(Kind kind, ByteView header, const Source* source, size_t size,
                      Completion* departure) = 0;

    // A cheaper way to send a kEager message. False, with nothing sent, if it would be held back.
    virtual bool try_send(const Envelope& envelope, ByteView data) = 0;

    // Lets the peer read these bytes until withdraw(handle). False if that cannot be done.
    virtual bool expose(const std::byte* bytes, size_t size, Key& key, void*& handle) = 0;
    virtual void withdraw(void* handle) = 0;

    // After kStarted, `read.run` follows, and must call end_read.
    virtual Reading read(Read& read) = 0;
    virtual void end_read(Read& read) = 0;

    Peer* peer = nullptr;   // set if the engine carries it
    size_t ring_limit = 0;  // a smaller eager message fits the engine's ring
    int64_t credit;         // how much more we may send eagerly
    int64_t until_refund;   // below 0, it is time to send the peer's credit back
    Protocol& protocol;
    const size_t eager_limit;
    const size_t fragment_size;

private:
    friend class Protocol;

    bool topped_up_ = false;
    Inflow* open_offer_ = nullptr;  // more of its extents are to come
    Queue<Inflow> pulling_;         // kData belongs to the first
    Inflow* next_to_ask_ = nullptr;
    size_t pulled_ahead_ = 0;  // bytes asked for that have not come
    std::map<uint32_t, uint32_t> aliases_;
};

}  // namespace openib::match
