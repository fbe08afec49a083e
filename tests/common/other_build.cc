// The BTL's stub as it would be if compiled against another Open MPI, which a macro chooses.
extern "C" {
#include "ompi_config.h"
}

#if defined(OTHER_DEBUG)
#undef OPAL_ENABLE_DEBUG
#define OPAL_ENABLE_DEBUG 1
#elif defined(OTHER_CUDA) && OPAL_CUDA_SUPPORT
#undef OPAL_CUDA_SUPPORT
#define OPAL_CUDA_SUPPORT 0
#elif defined(OTHER_CUDA)
#undef OPAL_CUDA_SUPPORT
#define OPAL_CUDA_SUPPORT 1
#elif defined(OTHER_FIELD)
// One more pointer in the middle of the communicator, as 5.0.7 has over 5.0.6.
#define c_keyhash c_keyhash, *c_added
#elif defined(OTHER_SERIES)
#undef OMPI_MINOR_VERSION
#define OMPI_MINOR_VERSION 9
#else
#undef OMPI_RELEASE_VERSION
#define OMPI_RELEASE_VERSION 99
#endif

// NOLINTBEGIN(bugprone-suspicious-include)
#include "btl_openib/base/text.cc"
#include "opal/mca/btl/openib/stub.cc"
#include "opal/mca/common/openib/guard.cc"
#include "opal/mca/common/openib/stub.cc"
// NOLINTEND(bugprone-suspicious-include)
