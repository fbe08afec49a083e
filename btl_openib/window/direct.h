// Operations on a part of a window that is mapped in this process.
#pragma once

#include "btl_openib/window/exposure.h"
#include "btl_openib/window/types.h"

namespace openib::window {

// `where` counts from the window's base. False if it is out of range.
bool apply_with_processor(Exposure& memory, const Operation& operation, const Span& where);

}  // namespace openib::window
