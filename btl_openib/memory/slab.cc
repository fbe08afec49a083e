#include "btl_openib/memory/slab.h"

#include <sys/mman.h>

#include "btl_openib/memory/budget.h"

namespace openib {

Slab::Slab(RegistrationCache& cache, size_t size, Rights rights)
    : pages_(nullptr, Unmap{(size + page_size() - 1) & ~(page_size() - 1)}) {
    void* pages =
        mmap(nullptr, this->size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    pages_.reset(static_cast<std::byte*>(pages));
    registration_ = cache.pin_evicting(pages, this->size(), rights);
    if (!registration_) throw LimitError(explain_refusal(Resource::kRegion, errno));
}

void Slab::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

}  // namespace openib
