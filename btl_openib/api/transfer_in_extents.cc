#include "btl_openib/api/transfer_in_extents.h"

#include <atomic>
#include <memory>

namespace openib {
namespace {

struct ExtentTransfer : Transfer {
    Engine* engine = nullptr;
    Transfer* whole = nullptr;
    Region* registered = nullptr;
};

// Extents can end on several threads at once.
void on_extent_end(Completion& completion) {
    const std::unique_ptr<ExtentTransfer> extent(&static_cast<ExtentTransfer&>(completion));
    Transfer& whole = *extent->whole;
    if (extent->registered) extent->engine->deregister_memory(extent->registered);
    if (extent->failed) std::atomic_ref(whole.failed) = true;
    if ((std::atomic_ref(whole.unfinished) -= extent->size) == 0) whole.run(whole);
}

}  // namespace

void transfer_in_extents(Engine& engine, Transfer& whole, DeviceSet devices,
                         const std::function<void(Transfer&)>& start) {
    const size_t total = whole.size;  // `whole` may be gone once its last extent has started
    whole.unfinished = total;
    whole.failed = false;
    for (size_t done = 0; done < total;) {
        auto* extent = new ExtentTransfer;
        extent->run = on_extent_end;
        extent->background = whole.background;
        extent->engine = &engine;
        extent->whole = &whole;
        extent->op = whole.op;
        extent->key = whole.key;
        extent->local = static_cast<std::byte*>(whole.local) + done;
        extent->remote_address = whole.remote_address + done;
        extent->size = Extents().after(done, total);
        extent->region = extent->registered =
            engine.register_memory(extent->local, extent->size,
                                   whole.op == Transfer::Op::kGet ? kGetDestination : 0, devices);
        done += extent->size;
        start(*extent);
    }
}

}  // namespace openib
