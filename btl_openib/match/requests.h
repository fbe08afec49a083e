// Sends and receives. Their memory is the caller's, is never constructed, and must last until the
// protocol hands them back.
#pragma once

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/completion.h"
#include "btl_openib/match/chains.h"

namespace openib::match {

class Route;

// Moves the bytes of data that is not contiguous, each call going on where the last one stopped.
struct Packer {
    // May pack fewer than `size`, so as not to split an element; gives the count.
    size_t (*pack)(void* layout, std::byte* to, size_t size);
    void (*unpack)(void* layout, const std::byte* from, size_t size);
};

// The application's buffer.
struct Data {
    std::byte* bytes;  // if it is contiguous
    size_t size;
    void* layout;  // if it is not; for the Packer
};

enum class Outcome : uint8_t { kDone, kTruncated, kCancelled, kPeerLost };

struct Request {
    Request* next;  // among the finished
    bool is_receive;
    Outcome outcome;
};

struct Receive : Request, Hook {
    // The caller sets these. At the end they are the message's envelope and the bytes stored.
    Envelope envelope;
    Data data;

    uint64_t number;  // in order of posting
};

struct Send : Request, Completion {
    Data data;  // the caller sets this

    Route* route;
    size_t sent;  // where the next kData starts
};

// The part of a send's data that has yet to go into a message.
struct Source {
    const Data& data;
    size_t& offset;
    const Packer& packer;

    size_t take(std::byte* to, size_t size) const {
        if (size == 0) return 0;
        if (data.layout) {
            size = packer.pack(data.layout, to, size);
        } else {
            copy_short(to, data.bytes + offset, size);
        }
        offset += size;
        return size;
    }
};

}  // namespace openib::match
