#include "btl_openib/window/direct.h"

namespace openib::window {
namespace {

// Small enough to stay in the first-level cache, and to let other ranks' updates in between.
constexpr size_t kDirectStep = 8192;

bool apply_in_steps(Exposure& memory, const Operation& operation, const Span& where) {
    Cursor origin(operation.origin);
    Cursor result(operation.result);
    std::array<std::byte, kDirectStep> operand;
    std::array<std::byte, kDirectStep> fetched;
    Access access{{operation.action(), operation.element, 0, 0, 0}, nullptr, operand.data()};
    for (Cutter cutter(where, operation.granule); !cutter.done();) {
        access.runs = cutter.cut(kDirectStep, access.header);
        const size_t size = access.header.size;
        if (operation.op != Op::kNoOp)
            origin.gather(operand.data(), operand_size(operation.op, size));
        if (!memory.apply(access, fetched.data())) return false;
        if (operation.fetches) result.scatter(fetched.data(), size);
    }
    return true;
}

}  // namespace

bool apply_with_processor(Exposure& memory, const Operation& operation, const Span& where) {
    const Span& local = operation.fetches ? operation.result : operation.origin;
    if (!operation.atomic && !where.layout && !local.layout && !memory.dynamic()) {
        return memory.copy(!operation.fetches, where.address,
                           reinterpret_cast<void*>(local.address), where.size);
    }
    if (!operation.atomic && !where.layout && !memory.dynamic() && local.is_on_gpu() &&
        Cursor(local).left_in_block() >= where.size) {
        const Run block = Cursor(local).take_block(where.size);
        return memory.copy(!operation.fetches, where.address,
                           reinterpret_cast<void*>(block.address), where.size, local.layout->gpu);
    }
    return apply_in_steps(memory, operation, where);
}

}  // namespace openib::window
