// MPI requests of our own, for data in host memory.
#pragma once

#include <array>
#include <deque>
#include <type_traits>

#include "btl_openib/base/spin_lock.h"
#include "ompi/mca/mtl/openib/operation.h"

namespace openib::mtl {

// For contiguous data, which needs neither a convertor nor the datatype.
struct PooledRequest {
    // What each start of a persistent one does.
    struct Recurring {
        match::Data data;
        int peer;
        int tag;
        bool receives;
    };

    ompi_request_t request;
    mca_mtl_request_t upper;
    alignas(match::Send) std::array<std::byte, kRequestSize> ours;
    PooledRequest* next_free;
    int holders;  // the application until it frees it, and the protocol until it has completed
    Recurring recurring;
};

// For any other data. While it is taken, it holds a reference to its convertor's datatype.
struct DerivedRequest : PooledRequest {
    // `kPrepare` is opal_convertor_copy_and_prepare_for_send or _recv.
    template <auto kPrepare>
    match::Data describe(const void* buffer, size_t count, ompi_datatype_t* datatype) {
        OMPI_DATATYPE_RETAIN(datatype);
        type = datatype;
        kPrepare(ompi_mpi_local_convertor, &type->super, count, buffer, kConvertorAsksNoDevice,
                 &convertor);
        return data_of(&convertor);
    }
    // May run the application's attribute callbacks.
    void release_datatype() {
        opal_convertor_cleanup(&convertor);
        OMPI_DATATYPE_RELEASE(type);
    }

    ompi_datatype_t* type;
    opal_convertor_t convertor;
};

inline PooledRequest& pooled_of(ompi_request_t* request) {
    return *reinterpret_cast<PooledRequest*>(request);
}

// `kThreads` is whether matching took its lock when a request was taken. That can change, so both
// pools exist. A request comes back by its req_free.
template <bool kThreads, class Request = PooledRequest>
class RequestPool {
public:
    bool has_free() const { return free_; }

    [[gnu::always_inline]] Request& take(ompi_communicator_t* communicator) {
        if constexpr (kThreads) lock_.lock();
        if (!free_) [[unlikely]]
            grow();
        PooledRequest& taken = *std::exchange(free_, free_->next_free);
        if constexpr (kThreads) lock_.unlock();
        OBJ_RETAIN(communicator);
        taken.request.req_mpi_object.comm = communicator;
        taken.request.req_complete = REQUEST_PENDING;
        taken.request.req_state = OMPI_REQUEST_ACTIVE;
        taken.request.req_status.MPI_ERROR = MPI_SUCCESS;
        taken.request.req_status._cancelled = 0;
        taken.holders = 2;
        return static_cast<Request&>(taken);
    }

    // For each of its holders.
    [[gnu::always_inline]] void let_go(PooledRequest& pooled) {
        if ((kThreads ? --std::atomic_ref(pooled.holders) : --pooled.holders) != 0) return;
        OMPI_REQUEST_FINI(&pooled.request);
        if constexpr (kDerived) static_cast<Request&>(pooled).release_datatype();
        ompi_communicator_t* communicator = pooled.request.req_mpi_object.comm;
        if constexpr (kThreads) lock_.lock();
        // Once there are threads, the other pool is not taken from.
        if (kThreads || !opal_using_threads()) [[likely]]
            pooled.next_free = std::exchange(free_, &pooled);
        if constexpr (kThreads) lock_.unlock();
        OBJ_RELEASE(communicator);
    }

private:
    static constexpr bool kDerived = std::is_same_v<Request, DerivedRequest>;

    void grow();

    PooledRequest* free_ = nullptr;
    SpinLock lock_;
    std::deque<Request> all_;
};

}  // namespace openib::mtl
