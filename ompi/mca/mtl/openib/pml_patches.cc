#include "ompi/mca/mtl/openib/pml_patches.h"

#include "ompi/mca/mtl/openib/buffered_sends.h"
#include "ompi/mca/mtl/openib/mtl.h"
#include "ompi/mca/mtl/openib/shortcuts.h"
#include "opal/mca/common/openib/patches/monitoring.h"
#include "opal/mca/common/openib/patches/persistent_send.h"

namespace openib::mtl {

void patch_pml() {
    Mtl& mtl = the_mtl();
    // Behind the shortcuts, a wrapper costs their messages nothing.
    patches::PmlCalls* behind = mtl.options.shortcuts ? install_shortcuts() : nullptr;
    back_up_attached_buffer(behind ? behind->send : mca_pml.pml_send,
                            behind ? behind->isend : mca_pml.pml_isend);
    patches::show_sends_to_monitoring();
    if (mtl.options.rewind_buffered) patches::take_buffered_sends();
    mtl.log().trace(behind ? "MTL shortcuts are on" : "MTL shortcuts are off");
}

void unpatch_pml() {
    patches::give_back_buffered_sends();
    patches::leave_monitoring();
    leave_attached_buffer();
    remove_shortcuts();
}

}  // namespace openib::mtl
