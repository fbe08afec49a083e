// The MTL's state, from mtl_init to mtl_finalize.
#pragma once

#include <deque>
#include <thread>

#include "btl_openib/match/engine_route.h"
#include "ompi/mca/mtl/openib/operation.h"
#include "ompi/mca/mtl/openib/options.h"
#include "ompi/mca/mtl/openib/request_pool.h"
#include "ompi/mca/mtl/openib/shared_memory.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib::mtl {

// What c_pml_comm points to. Its routes follow it, by rank; each is null until it is first used.
struct alignas(8) Communicator {
    uint32_t context_sent;
    int32_t rank;
    uint32_t context;

    match::Route*& route(int peer) { return reinterpret_cast<match::Route**>(this + 1)[peer]; }
};

inline Communicator& state_of(const ompi_communicator_t* communicator) {
    return *reinterpret_cast<Communicator*>(communicator->c_pml_comm);
}

class Mtl {
public:
    Mtl(Runtime& runtime, const Options& options);
    Mtl(const Mtl&) = delete;
    Mtl& operator=(const Mtl&) = delete;
    ~Mtl();

    // The first call shows that pml/cm has been chosen.
    void add_processes(std::span<ompi_proc_t*> processes);
    void remove_processes(std::span<ompi_proc_t*> processes);
    bool add_communicator(ompi_communicator_t* communicator);
    void remove_communicator(ompi_communicator_t* communicator);

    // Call these two without the protocol's lock. The first ends the job if there is no route.
    match::Route& route_to(ompi_communicator_t* communicator, int rank) {
        match::Route* known =
            std::atomic_ref(state_of(communicator).route(rank)).load(std::memory_order_acquire);
        return known ? *known : find_route(communicator, rank);
    }
    [[gnu::always_inline]] void complete_finished() {
        if (opal_using_threads()) [[unlikely]]
            return complete_finished_among_threads();
        while (match::Request* request = protocol.take_finished()) complete(*request);
    }

    // With the protocol's lock.
    [[gnu::always_inline]] void deliver(Peer& peer, uint8_t tag, ByteView bytes) {
        auto* route = static_cast<match::Route*>(peer.mtl_data);
        if (!route) [[unlikely]]
            route = &add_route(peer);
        if (!protocol.deliver(*route, tag, bytes)) [[unlikely]]
            refuse(peer.name);
    }
    // Without it: for the MTL or the BTL.
    void dispatch(Peer& peer, uint8_t tag, ByteView bytes);
    // Ends the job over a malformed message.
    [[noreturn]] void refuse(ProcessName sender);

    Engine& engine;
    match::Protocol protocol;
    RequestPool requests;

private:
    static int progress() noexcept;
    int progress_among_threads();
    void complete_finished_among_threads();
    match::Route& find_route(ompi_communicator_t* communicator, int rank);
    match::Route& add_route(Peer& peer);

    Runtime& runtime_;
    const Options options_;
    bool chosen_ = false;
    std::deque<match::EngineRoute> routes_;
    SharedMemory shared_memory_{*this};
    std::atomic<std::thread::id> progressing_{};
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

// The module's functions, in sends.cc and receives.cc.
void set_send_functions(mca_mtl_base_module_t& module);
void set_receive_functions(mca_mtl_base_module_t& module);

}  // namespace openib::mtl
