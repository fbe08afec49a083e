// The MTL's state, from mtl_init to mtl_finalize.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "btl_openib/match/matcher.h"
#include "btl_openib/status/board.h"
#include "ompi/mca/mtl/openib/engine_endpoints.h"
#include "ompi/mca/mtl/openib/operation.h"
#include "ompi/mca/mtl/openib/request_pool.h"
#include "ompi/mca/mtl/openib/shared_memory.h"
#include "opal/mca/common/openib/connected_jobs.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib::mtl {

// What c_pml_comm points to. Its endpoints follow it, by rank; each is null until it is first used.
struct alignas(8) Communicator {
    match::Origin origin;  // in a named context, with kAliasBit
    uint32_t context;

    match::Endpoint*& endpoint(int peer) {
        return reinterpret_cast<match::Endpoint**>(this + 1)[peer];
    }
    // Without the protocol's lock.
    [[gnu::always_inline]] match::Endpoint* known_endpoint(int peer) {
        return std::atomic_ref(endpoint(peer)).load(std::memory_order_acquire);
    }
};

inline Communicator& state_of(const ompi_communicator_t* communicator) {
    return *reinterpret_cast<Communicator*>(communicator->c_pml_comm);
}

class Mtl final : public match::Matcher {
public:
    Mtl(Runtime& runtime, const MtlSettings& options);
    Mtl(const Mtl&) = delete;
    Mtl& operator=(const Mtl&) = delete;
    // After close(), and once the engine has been destroyed.
    ~Mtl() = default;

    // Takes the MTL out of Open MPI and the engine. Gives whether pml/cm had been chosen.
    bool close();

    // The first call shows that pml/cm has been chosen.
    void add_processes(std::span<ompi_proc_t*> processes);
    void remove_processes(std::span<ompi_proc_t*> processes);
    bool add_communicator(ompi_communicator_t* communicator);
    void remove_communicator(ompi_communicator_t* communicator);

    // Call these two without the protocol's lock. The first ends the job if there is no endpoint.
    match::Endpoint& endpoint_to(ompi_communicator_t* communicator, int rank) {
        match::Endpoint* known = state_of(communicator).known_endpoint(rank);
        return known ? *known : find_endpoint(communicator, rank);
    }
    [[gnu::always_inline]] void complete_finished() {
        if (protocol.is_locked()) [[unlikely]]
            return static_cast<void>(complete_finished_among_threads());
        while (match::Request* request = protocol.take_finished_unlocked()) complete(*request);
    }
    // Starts a nonblocking receive. Call it without the protocol's lock.
    // With a `message`, it takes that one.
    void start_receive(match::Receive& receive, match::Message* message = nullptr) {
        post_receive(receive, message);
        complete_finished();
    }

    // These two need the protocol's lock. The first gives null for a peer that has no endpoint yet.
    [[gnu::always_inline]] match::Endpoint* known_endpoint(const Peer& peer) const {
        return endpoints_.find(peer);
    }
    [[gnu::always_inline]] void deliver(Peer& peer, uint8_t tag, ByteView bytes) {
        if (!protocol.deliver(endpoint_of(peer), tag, bytes)) [[unlikely]]
            refuse(peer.name);
    }
    // Without the protocol's lock: gives a message to the MTL or the BTL, by its tag.
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes);
    // Ends the job over a malformed message.
    [[noreturn]] void refuse(ProcessName sender);

    template <bool kThreads, class Request = PooledRequest>
    RequestPool<kThreads, Request>& requests() {
        return std::get<RequestPool<kThreads, Request>>(requests_);
    }
    gpu::GpuMemory& gpu() { return runtime_.gpu(); }
    HostLog& log() { return runtime_.log; }

    const MtlSettings options;

private:
    [[gnu::always_inline]] match::Endpoint& endpoint_of(Peer& peer) {
        match::Endpoint* known = endpoints_.find(peer);
        return known ? *known : endpoints_.add(peer);
    }
    static int progress() noexcept;
    int progress_among_threads();
    int complete_finished_among_threads();
    match::Endpoint& endpoint_from(Peer& peer) override { return endpoint_of(peer); }
    void on_malformed(Peer& peer) override { refuse(peer.name); }
    match::Endpoint& find_endpoint(ompi_communicator_t* communicator, int rank);

    Runtime& runtime_;
    bool chosen_ = false;
    EngineEndpoints endpoints_;
    std::map<const ompi_communicator_t*, std::vector<uint32_t>> other_jobs_;  // where there are any
    ConnectedJobs connected_jobs_{engine};
    SharedMemory shared_memory_{*this};
    std::optional<status::Board> board_;
    std::tuple<RequestPool<false>, RequestPool<true>, RequestPool<false, DerivedRequest>,
               RequestPool<true, DerivedRequest>>
        requests_;
};

// In place, because the hot paths can then address it directly; never destroyed by exit().
union MtlStorage {
    constexpr MtlStorage() : unused() {}
    ~MtlStorage() {}  // NOLINT(modernize-use-equals-default)

    char unused;
    Mtl mtl;
};
[[gnu::visibility("hidden")]] extern constinit MtlStorage storage;

inline Mtl& the_mtl() { return storage.mtl; }

// With `kLocks`, makes the call only if the matching lock is free.
template <bool kLocks, class Call>
[[gnu::always_inline]] inline bool if_matching_is_free(const Call& call) {
    if constexpr (!kLocks) return call();
    if (!the_mtl().protocol.lock().lock_if_free()) [[unlikely]]
        return false;
    const bool result = call();
    the_mtl().protocol.lock().unlock();
    return result;
}

// The module's functions, in sends.cc and receives.cc.
void set_send_functions(mca_mtl_base_module_t& module);
void set_receive_functions(mca_mtl_base_module_t& module);

}  // namespace openib::mtl
