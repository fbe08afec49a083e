#include "btl_openib/memory/provisioner.h"

namespace openib {

void Provisioner::stock(BufferPool& pool, const std::function<size_t()>& shortfall) {
    const std::lock_guard one_at_a_time(stocking_);
    std::unique_lock hold(lock_);
    while (const size_t count = shortfall()) {
        hold.unlock();
        auto slab = std::make_unique<Slab>(cache_, count * pool.buffer_size(), pool.rights());
        hold.lock();
        pool.add(std::move(slab));
    }
}

bool Provisioner::grow(BufferPool& pool) {
    std::unique_lock hold(lock_);
    const size_t size = pool.take_request();
    if (size == 0) return false;
    hold.unlock();
    try {
        auto slab = std::make_unique<Slab>(cache_, size, pool.rights());
        hold.lock();
        pool.add(std::move(slab));
        return true;
    } catch (const std::runtime_error&) {
        hold.lock();
        pool.note_refusal();
        return false;
    }
}

void Provisioner::request(size_t size, Rights rights,
                          std::function<void(std::unique_ptr<Slab>&)> then) {
    control_.offload({CallQueue::Kind::kMemory}, [=, this, then = std::move(then)] {
        std::unique_ptr<Slab> slab;
        try {
            slab = std::make_unique<Slab>(cache_, size, rights);
        } catch (const std::runtime_error&) {
            slab = nullptr;
        }
        const std::lock_guard hold(lock_);
        then(slab);
    });
}

void Provisioner::dispose(std::unique_ptr<Slab> slab) {
    if (!slab) return;
    control_.offload({CallQueue::Kind::kMemory}, [doomed = std::shared_ptr(std::move(slab))] {});
}

}  // namespace openib
