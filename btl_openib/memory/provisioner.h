// Registers and frees the data plane's memory for it, so that neither happens under its lock.
#pragma once

#include "btl_openib/base/control_plane.h"
#include "btl_openib/base/data_lock.h"
#include "btl_openib/memory/buffer_pool.h"

namespace openib {

class Provisioner {
public:
    Provisioner(RegistrationCache& cache, ControlPlane& control, DataLock& lock)
        : cache_(cache), control_(control), lock_(lock) {}

    // Call these two without the data lock: they block. The first adds slabs until `shortfall`,
    // which runs under the lock and counts buffers, gives 0. It throws if memory is refused.
    void stock(BufferPool& pool, const std::function<size_t()>& shortfall);
    // Adds what the pool has asked for, if that can be had. False if it did not grow.
    bool grow(BufferPool& pool);

    // These two are for callers that hold the lock. `then` runs under it, with null on a refusal,
    // and takes the slab if it still wants it.
    void request(size_t size, Rights rights, std::function<void(std::unique_ptr<Slab>&)> then);
    void dispose(std::unique_ptr<Slab> slab);

private:
    RegistrationCache& cache_;
    ControlPlane& control_;
    DataLock& lock_;
    std::mutex stocking_;
};

}  // namespace openib
