// One owning handle per verbs object.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstdlib>
#include <memory>
#include <system_error>

#include "btl_openib/base/data_lock.h"

namespace openib {

template <auto Destroy>
struct CallOnRelease {
    void operator()(auto* object) const {
        DataLock::forbid("a verb that destroys");
        Destroy(object);
    }
};

template <class Object, auto Destroy>
using Handle = std::unique_ptr<Object, CallOnRelease<Destroy>>;

using ContextHandle = Handle<ibv_context, ibv_close_device>;
using DomainHandle = Handle<ibv_pd, ibv_dealloc_pd>;
using RegionHandle = Handle<ibv_mr, ibv_dereg_mr>;
using CompletionChannelHandle = Handle<ibv_comp_channel, ibv_destroy_comp_channel>;
using CqHandle = Handle<ibv_cq, ibv_destroy_cq>;
using QpHandle = Handle<ibv_qp, ibv_destroy_qp>;
using SrqHandle = Handle<ibv_srq, ibv_destroy_srq>;
using AddressHandle = Handle<ibv_ah, ibv_destroy_ah>;

// For calls that return null and set errno.
template <class Object>
Object* created(Object* object, const char* call) {
    DataLock::forbid(call);
    if (!object) throw std::system_error(errno, std::generic_category(), call);
    return object;
}

// Providers return an errno value, its negative, or -1 with errno set.
inline int error_of(int result) { return result == -1 ? errno : std::abs(result); }

// Whether a call that creates something failed because the adapter or the host has no more.
inline bool lacks_room(int code) { return code == ENOMEM || code == EAGAIN || code == ENOSPC; }

// For calls that return 0 or an error.
inline void succeeded(int result, const char* call) {
    DataLock::forbid(call);
    if (result != 0) throw std::system_error(error_of(result), std::generic_category(), call);
}

}  // namespace openib
