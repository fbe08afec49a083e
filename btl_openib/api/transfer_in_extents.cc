#include "btl_openib/api/transfer_in_extents.h"

#include <memory>
#include <mutex>

namespace openib {
namespace {

struct Extent : Part {
    Engine& engine;
    Region* registered;
};

void on_extent_end(Completion& completion) {
    static std::mutex counting;  // extents can end on several threads at once
    const std::unique_ptr<Extent> extent(&static_cast<Extent&>(completion));
    if (extent->registered) extent->engine.deregister_memory(extent->registered);
    std::unique_lock hold(counting);
    if (!extent->piece.count(extent->failed)) return;
    hold.unlock();
    extent->piece.transfer->run(*extent->piece.transfer);
}

}  // namespace

// `whole` may be gone once its last extent has started.
void transfer_in_extents(Engine& engine, Transfer& whole, DeviceSet devices,
                         const std::function<void(Transfer&)>& start) {
    const Rights rights = whole.op == Transfer::Op::kGet ? kGetDestination : 0;
    for (Piece rest = Piece::all_of(whole); rest.size != 0;) {
        const Piece piece = rest.cut(Extents().after(rest.offset, whole.size));
        auto* extent =
            new Extent{Part(piece), engine,
                       engine.register_memory(piece.local(), piece.size, rights, devices)};
        extent->run = on_extent_end;
        extent->background = whole.background;
        extent->region = extent->registered;
        start(*extent);
    }
}

}  // namespace openib
