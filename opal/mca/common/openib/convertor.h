// Open MPI's datatype engine, for data that stays in this process.
#pragma once

#include <array>

#include "opal/mca/common/openib/compat.h"

namespace openib {

// Ready for opal_convertor_prepare_for_send or _recv.
struct LocalConvertor : opal_convertor_t {
    explicit LocalConvertor(uint32_t more_flags = 0) : opal_convertor_t{} {
        OBJ_CONSTRUCT(this, opal_convertor_t);
        remoteArch = ompi_mpi_local_convertor->remoteArch;
        flags = ompi_mpi_local_convertor->flags | more_flags;
        master = ompi_mpi_local_convertor->master;
    }
    LocalConvertor(const LocalConvertor&) = delete;
    LocalConvertor& operator=(const LocalConvertor&) = delete;
    ~LocalConvertor() { OBJ_DESTRUCT(this); }
};

// Calls `visit(offset, length)` for the blocks of one instance, in order, while that gives true.
template <class Visit>
void for_each_block(const opal_datatype_t& type, Visit visit) {
    // At address 0, the blocks' addresses are their offsets. Nothing is read.
    LocalConvertor convertor(kConvertorAsksNoDevice);
    opal_convertor_prepare_for_send(&convertor, &type, 1, nullptr);
    for (bool done = false; !done;) {
        std::array<iovec, 128> blocks;
        uint32_t count = blocks.size();
        size_t bytes = 0;
        done = opal_convertor_raw(&convertor, blocks.data(), &count, &bytes) != 0;
        for (const iovec& block : std::span(blocks).first(count)) {
            if (!visit(reinterpret_cast<intptr_t>(block.iov_base), block.iov_len)) return;
        }
    }
}

// Both are prepared, for the same amount of data.
inline void copy_between(opal_convertor_t& sender, opal_convertor_t& receiver) {
    Bytes packed(std::min(sender.local_size, size_t{1} << 20));
    for (bool done = false; !done;) {
        iovec piece{packed.data(), packed.size()};
        uint32_t pieces = 1;
        size_t size = packed.size();
        done = opal_convertor_pack(&sender, &piece, &pieces, &size) != 0;
        piece.iov_len = size;
        opal_convertor_unpack(&receiver, &piece, &pieces, &size);
    }
}

}  // namespace openib
