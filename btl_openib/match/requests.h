// Sends and receives. Their memory is the caller's, is never constructed, and must last until the
// protocol hands them back.
#pragma once

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/completion.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/match/hash_table.h"

namespace openib::match {

class Protocol;

// Moves the bytes of data that is not contiguous, each call going on where the last one stopped.
struct Packer {
    // May pack fewer than `size`, so as not to split an element; gives the count.
    size_t (*pack)(void* layout, std::byte* to, size_t size);
    void (*unpack)(void* layout, const std::byte* from, size_t size);
    // For contiguous data on a GPU, in either direction.
    void (*copy)(void* to, const void* from, size_t size) = nullptr;
};

// The application's buffer.
struct Data {
    std::byte* bytes;  // if it is contiguous
    size_t size;
    void* layout;  // set if only the Packer may touch it

    bool is_contiguous() const { return !layout || bytes; }
    bool is_on_gpu() const { return layout && bytes; }
};

enum class Outcome : uint8_t { kDone, kTruncated, kCancelled, kPeerLost };

struct Request {
    Request* next;  // among the finished
    bool is_receive;
    Outcome outcome;
};

// A completion's callback can post the receive that starts the locking, while its caller goes on
// taking from `plain` without the lock. So the background thread adds only to `locked`.
struct Finished {
    Queue<Request> plain;
    Queue<Request> locked;
};

struct Receive : Request, Hook<> {
    // The caller sets these. At the end they are the message's envelope and the bytes stored.
    Envelope envelope;
    Data data;

    uint64_t number;  // in order of posting

    // For a message of `size` bytes: sets the outcome, and data.size to what will be stored.
    void fit(size_t size) {
        outcome = size > data.size ? Outcome::kTruncated : Outcome::kDone;
        data.size = std::min(size, data.size);
    }

    // Drops what lies beyond the buffer.
    void store(size_t offset, ByteView bytes, const Packer& packer) const {
        const size_t size = std::min(bytes.size(), data.size - offset);
        if (size == 0) return;
        if (!data.layout) {
            copy_long(data.bytes + offset, bytes.data(), size);
        } else if (data.bytes) {
            packer.copy(data.bytes + offset, bytes.data(), size);
        } else {
            packer.unpack(data.layout, bytes.data(), size);
        }
    }
};

struct Send : Request, Completion {
    Data data;  // the caller sets this

    Protocol* protocol;
    size_t sent;  // where the next kData starts
    SendId id;    // while it waits for the receiver
};

// The part of a send's data that has yet to go into a message.
struct Payload {
    const Data& data;
    size_t& offset;
    const Packer& packer;

    size_t take(std::byte* to, size_t size) const {
        if (size == 0) return 0;
        if (!data.layout) {
            copy_short(to, data.bytes + offset, size);
        } else if (data.bytes) {
            packer.copy(to, data.bytes + offset, size);
        } else {
            size = packer.pack(data.layout, to, size);
        }
        offset += size;
        return size;
    }
};

}  // namespace openib::match
