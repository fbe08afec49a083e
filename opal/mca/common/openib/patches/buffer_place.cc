#include "opal/mca/common/openib/patches/buffer_place.h"

#include <dlfcn.h>

#include <array>

#include "opal/mca/common/openib/convertor.h"
#include "opal/mca/common/openib/patches/imports.h"

namespace openib::patches {
namespace {

using Prepare = decltype(opal_convertor_prepare_for_send);

bool (*gpu_holds)(const void*);
Prepare* open_mpi_prepare_send;
Prepare* open_mpi_prepare_receive;

// An address of the data, in the GPU's memory if any is. MPI lets one datatype span several
// variables only from MPI_BOTTOM, so elsewhere the first byte speaks for all.
const void* telling_address(const opal_datatype_t& type, const void* buffer) {
    constexpr uintptr_t kLeastPage = 4096;
    uintptr_t telling = reinterpret_cast<uintptr_t>(buffer) + type.true_lb;
    if (buffer != MPI_BOTTOM || (type.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS))
        return reinterpret_cast<void*>(telling);
    uintptr_t host_page = UINTPTR_MAX;
    for_each_block(type, [&](uintptr_t block, size_t /*length*/) {
        if (std::exchange(host_page, block / kLeastPage) == block / kLeastPage) return true;
        telling = block;
        return !gpu_holds(reinterpret_cast<void*>(block));
    });
    return reinterpret_cast<void*>(telling);
}

// Open MPI does nothing with the address but ask the driver about it, and keep it.
template <Prepare*& kOriginal>
int32_t prepare_by_data(opal_convertor_t* convertor, const opal_datatype_t* type, size_t count,
                        const void* buffer) {
    const bool asks = count != 0 && type->size != 0 && !(convertor->flags & kConvertorAsksNoDevice);
    const int32_t status =
        kOriginal(convertor, type, count, asks ? telling_address(*type, buffer) : buffer);
    convertor->pBaseBuf = static_cast<unsigned char*>(const_cast<void*>(buffer));
    return status;
}

// Whether a convertor that was prepared for one address works on the one that it is then given.
bool convertors_can_be_moved() {
    struct Gapped {
        short first;
        int second;
        bool operator==(const Gapped&) const = default;
    };
    using Pair = std::array<Gapped, 2>;
    Pair decoy{};
    Pair source{{{1, 2}, {3, 4}}};
    Pair target{};
    LocalConvertor sender(kConvertorAsksNoDevice);
    LocalConvertor receiver(kConvertorAsksNoDevice);
    const opal_datatype_t* type = &(MPI_SHORT_INT)->super;
    open_mpi_prepare_send(&sender, type, decoy.size(), decoy.data());
    open_mpi_prepare_receive(&receiver, type, decoy.size(), decoy.data());
    sender.pBaseBuf = reinterpret_cast<unsigned char*>(source.data());
    receiver.pBaseBuf = reinterpret_cast<unsigned char*>(target.data());
    copy_between(sender, receiver);
    return target == source;
}

template <class Function>
bool find_original(const char* name, Function*& original) {
    original = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
    return original != nullptr;
}

template <class Function>
bool redirect_calls(const char* name, Function* original, Function* replacement) {
    return redirect_imports(name, reinterpret_cast<void*>(original),
                            reinterpret_cast<void*>(replacement));
}

#if OMPI_MAJOR_VERSION == 4

// A collective's copy of a rank's own part. From 5.0 on, it asks about each block.
decltype(opal_datatype_copy_content_same_ddt)* open_mpi_copy;

int32_t copy_by_data(const opal_datatype_t* type, int32_t count, char* to, char* from) {
    if (count == 0 || type->size == 0 || (type->true_lb == 0 && to && from) ||
        !(gpu_holds(telling_address(*type, to)) || gpu_holds(telling_address(*type, from))))
        return open_mpi_copy(type, count, to, from);
    LocalConvertor sender;
    LocalConvertor receiver;
    opal_convertor_prepare_for_send(&sender, type, count, from);
    opal_convertor_prepare_for_recv(&receiver, type, count, to);
    copy_between(sender, receiver);
    return OPAL_SUCCESS;
}

bool redirect_local_copies() {
    constexpr const char* kCopy = "opal_datatype_copy_content_same_ddt";
    return find_original(kCopy, open_mpi_copy) &&
           redirect_calls(kCopy, open_mpi_copy, copy_by_data);
}

#else

bool redirect_local_copies() { return true; }

#endif

bool redirect_datatype_engine() {
    constexpr const char* kSend = "opal_convertor_prepare_for_send";
    constexpr const char* kReceive = "opal_convertor_prepare_for_recv";
    return find_original(kSend, open_mpi_prepare_send) &&
           find_original(kReceive, open_mpi_prepare_receive) && convertors_can_be_moved() &&
           redirect_calls(kSend, open_mpi_prepare_send, prepare_by_data<open_mpi_prepare_send>) &&
           redirect_calls(kReceive, open_mpi_prepare_receive,
                          prepare_by_data<open_mpi_prepare_receive>) &&
           redirect_local_copies();
}

}  // namespace

bool judge_buffers_by_their_data(bool (*is_on_gpu)(const void* address)) {
    gpu_holds = is_on_gpu;
    static const bool redirected = redirect_datatype_engine();
    return redirected;
}

}  // namespace openib::patches
