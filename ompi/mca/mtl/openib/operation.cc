#include "ompi/mca/mtl/openib/operation.h"

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

template <auto Convert>
size_t convert(void* convertor, const std::byte* bytes, size_t size) {
    iovec piece{const_cast<std::byte*>(bytes), size};
    uint32_t pieces = 1;
    Convert(static_cast<opal_convertor_t*>(convertor), &piece, &pieces, &size);
    return size;
}

}  // namespace

const match::Packer kConvertorPacker = {
    [](void* convertor, std::byte* to, size_t size) {
        return convert<opal_convertor_pack>(convertor, to, size);
    },
    [](void* convertor, const std::byte* from, size_t size) {
        convert<opal_convertor_unpack>(convertor, from, size);
    },
    [](void* to, const void* from, size_t size) {
        the_mtl().gpu().accelerator()->copy(to, from, size);
    },
};

bool is_on_gpu(const void* address) { return the_mtl().gpu().holds(address); }

}  // namespace openib::mtl
