// Between pml/cm's requests and convertors, and the protocol's requests and data.
#pragma once

#include "btl_openib/match/requests.h"
#include "opal/mca/common/openib/completion.h"

namespace openib::mtl {

static_assert(match::kAnySource == MPI_ANY_SOURCE && match::kAnyTag == MPI_ANY_TAG);

// The protocol's request lies in the space that pml/cm leaves after its own.
inline constexpr size_t kRequestSize = std::max(sizeof(match::Send), sizeof(match::Receive));

template <class Request>
Request& request_in(mca_mtl_request_t* upper) {
    return *reinterpret_cast<Request*>(upper + 1);
}

// A send of our own, which has no ompi_req.
struct OwnSend {
    mca_mtl_request_t upper{};
    match::Send send{};
};

extern const match::Packer kConvertorPacker;

bool is_on_gpu(const void* address);

[[gnu::always_inline]] inline match::Data data_of(opal_convertor_t* convertor) {
    const auto start = [convertor] {
        return reinterpret_cast<std::byte*>(convertor->pBaseBuf) + convertor->pDesc->true_lb;
    };
    if ((convertor->flags & (CONVERTOR_NO_OP | kConvertorOnDevice)) != CONVERTOR_NO_OP)
        [[unlikely]] {
        return {convertor->flags & CONVERTOR_NO_OP ? start() : nullptr, convertor->local_size,
                convertor};
    }
    return {start(), convertor->local_size, nullptr};
}

// Up to 4.1.5, the convertor of a contiguous send has little but these two fields set.
[[gnu::always_inline]] inline match::Data data_to_send(opal_convertor_t* convertor) {
    if (convertor->flags & CONVERTOR_SEND) return data_of(convertor);
    const bool on_gpu = kBuiltWithCuda && is_on_gpu(convertor->pBaseBuf);
    return {reinterpret_cast<std::byte*>(convertor->pBaseBuf), convertor->local_size,
            on_gpu ? convertor : nullptr};
}

inline int error_of(match::Outcome outcome) {
    if (outcome == match::Outcome::kTruncated) return MPI_ERR_TRUNCATE;
    return outcome == match::Outcome::kPeerLost ? MPI_ERR_OTHER : MPI_SUCCESS;
}

inline void describe(ompi_status_public_t& status, const match::Envelope& envelope, size_t size) {
    status.MPI_SOURCE = envelope.source;
    status.MPI_TAG = envelope.tag;
    status._ucount = size;
}

// These run Open MPI's callbacks, so no lock may be held. The request is then no longer ours.
[[gnu::always_inline]] inline void hand_back(mca_mtl_request_t* upper) {
    // pml/cm completes its own requests with no release.
    __atomic_thread_fence(__ATOMIC_RELEASE);
    upper->completion_callback(upper);
}

inline void complete_send(mca_mtl_request_t* upper, match::Outcome outcome) {
    if (ompi_request_t* request = upper->ompi_req) {
        request->req_status.MPI_ERROR = error_of(outcome);
        request->req_status._cancelled = outcome == match::Outcome::kCancelled;
    }
    hand_back(upper);
}

[[gnu::always_inline]] inline void complete(match::Request& request) {
    auto* upper = reinterpret_cast<mca_mtl_request_t*>(&request) - 1;
    if (!request.is_receive) return complete_send(upper, request.outcome);
    const auto& receive = static_cast<match::Receive&>(request);
    ompi_status_public_t& status = upper->ompi_req->req_status;
    describe(status, receive.envelope, receive.data.size);
    if (request.outcome != match::Outcome::kDone) [[unlikely]] {
        status.MPI_ERROR = error_of(request.outcome);
        status._cancelled = request.outcome == match::Outcome::kCancelled;
    }
    hand_back(upper);
}

}  // namespace openib::mtl
