// What each kind of fragment on a link means. Nothing in one is trusted.
#pragma once

#include "btl_openib/engine/worker.h"

namespace openib {

// With `direct`, a whole message is left where it lies for the caller to deliver.
Receiver::Verdict on_link_fragment(Worker& worker, Link& link, ByteView fragment, bool direct);

}  // namespace openib
