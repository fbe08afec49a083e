// The kernel's two interfaces on a device file. Both throw a Failure with the kernel's errno.
#pragma once

#include <rdma/rdma_user_ioctl_cmds.h>

#include "contrib/softhca/connectx/adapter.h"

namespace softhca::connectx {

void run_write_command(Session& session, std::span<const char> bytes);
// Has only what write() cannot do. For the rest, EPROTONOSUPPORT makes libibverbs use that.
void run_ioctl_method(Session& session, ib_uverbs_ioctl_hdr& header);

// softhca's verbs report failure in two ways.
template <class Object>
Object* made(Object* object) {
    if (object == nullptr) throw Failure(errno);
    return object;
}
inline void done(int error) { require(error == 0, error); }

// The object stays where it is until its own command destroys it.
template <class Object>
Object& look_up(Table<Object>& table, uint32_t handle) {
    const std::lock_guard guard(Adapter::get().mutex);
    const auto found = table.find(handle);
    require(found != table.end());
    return found->second;
}

template <class Object>
uint32_t enter(Table<Object>& table, uint32_t handle, Object object) {
    const std::lock_guard guard(Adapter::get().mutex);
    table.emplace(handle, std::move(object));
    return handle;
}

}  // namespace softhca::connectx
