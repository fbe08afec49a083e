#include "btl_openib/memory/slab.h"

#include "btl_openib/memory/budget.h"

namespace openib {

Slab::Slab(RegistrationCache& cache, size_t size, Rights rights)
    : pages_(size), registration_(cache.pin_evicting(pages_.data(), pages_.size(), rights)) {
    if (!registration_) throw LimitError(explain_refusal(Resource::kRegion, errno));
}

}  // namespace openib
