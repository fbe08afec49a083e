// pml/ob1 needs no room in the attached buffer for a buffered send of an eager size, and programs
// with too small a buffer, or none, have come to rely on that. pml/cm would fail them, so such a
// message is sent from a copy on the heap.
#pragma once

#include "opal/mca/common/openib/compat.h"

namespace openib::mtl {

// Wraps the two entries through which buffered sends reach pml/cm.
void back_up_attached_buffer(mca_pml_base_module_send_fn_t& send,
                             mca_pml_base_module_isend_fn_t& isend);
void leave_attached_buffer();

}  // namespace openib::mtl
