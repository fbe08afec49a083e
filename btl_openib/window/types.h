// What a window and the MPI layer above it tell each other.
#pragma once

#include <atomic>
#include <vector>

#include "btl_openib/gpu/gpu_memory.h"
#include "btl_openib/window/layout.h"
#include "btl_openib/window/rank_state.h"

namespace openib::window {

enum class Status : uint8_t {
    kOk,
    kRange,   // outside the window, or in no attached region
    kSync,    // not allowed in this epoch
    kAttach,  // overlaps an attached region, or is not attached
    kLost,    // the target is lost, or cannot be reached
};

// What an origin needs to know of a target's memory. It travels as plain bytes.
struct Descriptor {
    uint64_t address = 0;
    uint64_t size = 0;
    uint32_t unit = 1;    // of displacements
    uint32_t rights = 0;  // what the adapter may do there; the rest needs messages
    RemoteKey key;
};

// The MPI layer. It is called on the application's threads, with no lock held.
class Runner {
public:
    virtual ~Runner() = default;

    // Null if there is no path. The window releases the peer.
    virtual Peer* reach(uint32_t rank) = 0;
    // One step of a wait. It must poll the engine.
    virtual void poll() = 0;
};

// A rank of this host whose part of the window is mapped here.
struct Neighbour {
    uint32_t rank;
    uint32_t unit;
    void* base;
    uint64_t size;
    RankState* state;
    std::atomic<uint8_t>* our_post;    // set by our MPI_Win_post, cleared by its MPI_Win_start
    std::atomic<uint8_t>* their_post;  // the reverse
};

// Registers memory that may be on a GPU, for the adapter alone to reach.
struct Pinner {
    Region* register_memory(const void* address, size_t size, Rights rights) const {
        return gpu ? gpu->register_unstaged(address, size, rights)
                   : engine.register_memory(address, size, rights);
    }
    void deregister_memory(Region* region) const {
        gpu ? gpu->deregister_memory(region) : engine.deregister_memory(region);
    }

    Engine& engine;
    gpu::GpuMemory* gpu;
};

struct Setup {
    bool is_all_mapped() const { return neighbours.size() + 1 == ranks; }

    uint64_t id = 0;  // the same on all ranks, and no other window's
    uint32_t rank = 0;
    uint32_t ranks = 1;

    void* base = nullptr;
    uint64_t size = 0;
    uint32_t unit = 1;
    bool dynamic = false;
    gpu::GpuMemory* gpu = nullptr;  // null unless the process has a GPU

    RankState* shared_state = nullptr;  // null without neighbours
    std::vector<Neighbour> neighbours;  // by rank, without this one

    Rights rdma = kRemoteRead | kRemoteWrite;  // what may bypass messages, from here and to here
    bool adapter_atomics = false;              // the same on all ranks
    // A lock may wait for the operations that follow it. Only one thread at a time may use the
    // windows that have this.
    bool defer_locks = false;
};

// Ends when the origin's buffers are free and its results have arrived.
struct Request {
    Request* next = nullptr;
    uint32_t unfinished = 0;
    Status status = Status::kOk;
};

// A put, get, accumulate or atomic. All spans in use hold `target.size` bytes.
struct Operation {
    uint32_t rank = 0;
    int64_t displacement = 0;
    Span target;  // its address is in bytes from the displacement
    Span origin;  // unused for kNoOp; for kCompareSwap the new value, then the one to compare with
    Span result;  // used if `fetches`
    Op op = Op::kReplace;
    Element element = Element::kOpaque;
    bool fetches = false;
    bool atomic = false;   // otherwise a put or a get
    uint32_t granule = 1;  // the bytes of one element
    Request* request = nullptr;

    bool writes() const { return op != Op::kNoOp; }
    uint8_t action() const {
        return static_cast<uint8_t>(op) | (fetches ? AccessHeader::kFetches : 0);
    }
};

}  // namespace openib::window
