// Open MPI's datatypes and operations in the window protocol's terms.
#pragma once

#include <array>
#include <memory>

#include "btl_openib/base/spin_lock.h"
#include "btl_openib/window/layout.h"
#include "opal/mca/common/openib/compat.h"

namespace openib::osc {

using LayoutHandle = std::shared_ptr<const window::Layout>;

// The layouts of the datatypes that were used last. It retains each datatype, so that another
// cannot take its address. Thread safe.
class LayoutCache {
public:
    LayoutCache() = default;
    LayoutCache(const LayoutCache&) = delete;
    LayoutCache& operator=(const LayoutCache&) = delete;
    ~LayoutCache();

    LayoutHandle find(ompi_datatype_t* type);

private:
    struct Entry {
        ompi_datatype_t* type = nullptr;
        LayoutHandle layout;
    };

    SpinLock lock_;
    std::array<Entry, 8> entries_;  // the last used first
};

inline bool is_contiguous(const ompi_datatype_t* type, OscCount count) {
    const auto flags = type->super.flags;
    return (flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) &&
           (count == 1 || (flags & OPAL_DATATYPE_FLAG_NO_GAPS));
}

// For the component's start: the table below.
void index_predefined_handles();

// By Fortran handle, which is a small number for all that is predefined.
inline std::array<window::Element, 128> elements_by_handle;

window::Element search_element(const ompi_datatype_t* predefined);

// kOpaque for a type that has no arithmetic.
inline window::Element element_of(const ompi_datatype_t* predefined) {
    const size_t handle = predefined->d_f_to_c_index;
    const bool listed =
        handle < elements_by_handle.size() && elements_by_handle[handle] != window::Element::kCount;
    return listed ? elements_by_handle[handle] : search_element(predefined);
}

window::Op search_op(const ompi_op_t* op);

// kCount for an operation of the user's. Open MPI does not install all that op.h includes, so only
// the handles' addresses are used.
inline window::Op op_of(const ompi_op_t* op) {
    return op == MPI_SUM ? window::Op::kSum : search_op(op);
}

}  // namespace openib::osc
