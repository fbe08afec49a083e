// Puts, gets, accumulates and atomics.
#include "ompi/mca/osc/openib/module.h"
#include "ompi/mca/osc/openib/progress.h"

namespace openib::osc {
namespace {

using window::Op;
using window::Operation;

// A buffer, or the target's memory from the displacement.
struct Typed {
    const void* address = nullptr;
    OscCount count = 0;
    ompi_datatype_t* type = nullptr;

    uint64_t size() const { return type ? type->super.size * count : 0; }
    bool is_plain() const { return !type || is_contiguous(type, count); }

    window::Span plain_span(uint64_t bytes) const {
        return {reinterpret_cast<uintptr_t>(address) + (type ? type->super.true_lb : 0), bytes};
    }
};

struct Call {
    Typed origin;
    Typed result;
    Typed target;
    ompi_request_t** request = nullptr;
};

[[gnu::noinline]] int run_with_request(Module& module, Operation& operation,
                                       ompi_request_t** handle) {
    WindowRequest& request = Progress::new_request(module);
    operation.request = &request.ours;
    bool pending = false;
    const int error = to_mpi(module.window->access(operation, pending));
    *handle = error == MPI_SUCCESS ? &request.mpi : MPI_REQUEST_NULL;
    error == MPI_SUCCESS ? Progress::launch(module, request, pending) : Progress::discard(request);
    return error;
}

[[gnu::always_inline]] inline int run(Module& module, Operation& operation,
                                      ompi_request_t** request) {
    if (request) return run_with_request(module, operation, request);
    bool pending = false;
    return to_mpi(module.window->access(operation, pending));
}

[[gnu::noinline]] int run_with_layouts(Module& module, Operation& operation, const Call& call) {
    const auto lay_out = [&](const Typed& typed, window::Span& span) -> LayoutHandle {
        if (typed.is_plain() || operation.target.size == 0) return nullptr;
        LayoutHandle layout = module.layouts.find(typed.type);
        span.address = reinterpret_cast<uintptr_t>(typed.address);
        span.layout = layout.get();
        return layout;
    };
    const std::array layouts = {lay_out(call.origin, operation.origin),
                                lay_out(call.result, operation.result),
                                lay_out(call.target, operation.target)};
    const auto mark = [&](const Typed& typed, window::Span& span) {
        return typed.type && module.accelerator ? mark_if_on_gpu(span, *module.accelerator)
                                                : nullptr;
    };
    const std::array marks = {mark(call.origin, operation.origin),
                              mark(call.result, operation.result)};
    return run(module, operation, call.request);
}

// As in a send and a receive, the data may be shorter than the room for it.
[[gnu::always_inline]] inline int issue(ompi_win_t* handle, Operation& operation,
                                        const Call& call) {
    const uint64_t size = (call.origin.type ? call.origin : call.target).size();
    if (size > call.target.size() || (call.result.type && size > call.result.size())) [[unlikely]]
        return MPI_ERR_TRUNCATE;
    operation.origin = call.origin.plain_span(size);
    operation.result = call.result.plain_span(size);
    operation.target = call.target.plain_span(size);
    operation.fetches = call.result.type != nullptr;
    if (call.origin.is_plain() && call.result.is_plain() && call.target.is_plain() &&
        !module_of(handle).accelerator) [[likely]]
        return run(module_of(handle), operation, call.request);
    return run_with_layouts(module_of(handle), operation, Call(call));
}

[[gnu::always_inline]] inline int move_data(ompi_win_t* handle, int rank, ptrdiff_t displacement,
                                            const Call& call) {
    Operation operation;
    operation.rank = rank;
    operation.displacement = displacement;
    operation.op = call.origin.type ? Op::kReplace : Op::kNoOp;
    return issue(handle, operation, call);
}

// Both sides must have the same type and count, with nothing before or between the elements.
template <Transfer::Op kOp>
[[gnu::always_inline]] inline bool try_short(ompi_win_t* handle, int rank, ptrdiff_t displacement,
                                             const Typed& local, const Typed& target) {
    Module& module = module_of(handle);
    const opal_datatype_t& type = target.type->super;
    const uint64_t size = type.size * target.count;
    return local.type == target.type && local.count == target.count && target.is_plain() &&
           type.true_lb == 0 && size - 1 < ShortTransfers::kLargest && !module.accelerator &&
           module.window->try_short<kOp>(rank, displacement, const_cast<void*>(local.address),
                                         size);
}

// Null if it mixes several.
ompi_datatype_t* basic_type_of(ompi_datatype_t* type) {
    return ompi_datatype_is_predefined(type)
               ? type
               : ompi_datatype_get_single_predefined_type_from_args(type);
}

[[gnu::always_inline]] inline int update(ompi_win_t* handle, int rank, ptrdiff_t displacement,
                                         const ompi_op_t* op, Call call) {
    Operation operation;
    operation.rank = rank;
    operation.displacement = displacement;
    operation.atomic = true;
    operation.op = op_of(op);
    if (operation.op == Op::kCount) [[unlikely]]
        return MPI_ERR_OP;
    if (operation.op == Op::kNoOp) call.origin = {};
    if (const ompi_datatype_t* basic = basic_type_of(call.target.type)) [[likely]] {
        operation.element = element_of(basic);
        operation.granule = std::max<size_t>(basic->super.size, 1);
    }
    if (!window::is_defined(operation.op, operation.element) && call.target.size() != 0)
        [[unlikely]] {
        return MPI_ERR_OP;
    }
    if (call.origin.type != call.target.type && call.origin.size() % operation.granule != 0)
        [[unlikely]] {
        return MPI_ERR_TYPE;
    }
    return issue(handle, operation, call);
}

[[gnu::noinline]] int rput(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type,
                           int rank, ptrdiff_t displacement, OscCount count, ompi_datatype_t* type,
                           ompi_win_t* handle, ompi_request_t** request) noexcept {
    return move_data(handle, rank, displacement,
                     {{origin, origin_count, origin_type}, {}, {nullptr, count, type}, request});
}

int put(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type, int rank,
        ptrdiff_t displacement, OscCount count, ompi_datatype_t* type,
        ompi_win_t* handle) noexcept {
    if (!origin_type || !type) __builtin_unreachable();
    if (try_short<Transfer::Op::kPut>(handle, rank, displacement,
                                      {origin, origin_count, origin_type}, {nullptr, count, type}))
        return MPI_SUCCESS;
    return rput(origin, origin_count, origin_type, rank, displacement, count, type, handle,
                nullptr);
}

[[gnu::noinline]] int rget(void* result, OscCount result_count, ompi_datatype_t* result_type,
                           int rank, ptrdiff_t displacement, OscCount count, ompi_datatype_t* type,
                           ompi_win_t* handle, ompi_request_t** request) noexcept {
    return move_data(handle, rank, displacement,
                     {{}, {result, result_count, result_type}, {nullptr, count, type}, request});
}

int get(void* result, OscCount result_count, ompi_datatype_t* result_type, int rank,
        ptrdiff_t displacement, OscCount count, ompi_datatype_t* type,
        ompi_win_t* handle) noexcept {
    if (!result_type || !type) __builtin_unreachable();
    if (try_short<Transfer::Op::kGet>(handle, rank, displacement,
                                      {result, result_count, result_type}, {nullptr, count, type}))
        return MPI_SUCCESS;
    return rget(result, result_count, result_type, rank, displacement, count, type, handle,
                nullptr);
}

int raccumulate(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type, int rank,
                ptrdiff_t displacement, OscCount count, ompi_datatype_t* type, ompi_op_t* op,
                ompi_win_t* handle, ompi_request_t** request) noexcept {
    return update(handle, rank, displacement, op,
                  {{origin, origin_count, origin_type}, {}, {nullptr, count, type}, request});
}

int accumulate(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type, int rank,
               ptrdiff_t displacement, OscCount count, ompi_datatype_t* type, ompi_op_t* op,
               ompi_win_t* handle) noexcept {
    return raccumulate(origin, origin_count, origin_type, rank, displacement, count, type, op,
                       handle, nullptr);
}

int rget_accumulate(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type,
                    void* result, OscCount result_count, ompi_datatype_t* result_type, int rank,
                    ptrdiff_t displacement, OscCount count, ompi_datatype_t* type, ompi_op_t* op,
                    ompi_win_t* handle, ompi_request_t** request) noexcept {
    return update(handle, rank, displacement, op,
                  {{origin, origin_count, origin_type},
                   {result, result_count, result_type},
                   {nullptr, count, type},
                   request});
}

int get_accumulate(const void* origin, OscCount origin_count, ompi_datatype_t* origin_type,
                   void* result, OscCount result_count, ompi_datatype_t* result_type, int rank,
                   ptrdiff_t displacement, OscCount count, ompi_datatype_t* type, ompi_op_t* op,
                   ompi_win_t* handle) noexcept {
    return rget_accumulate(origin, origin_count, origin_type, result, result_count, result_type,
                           rank, displacement, count, type, op, handle, nullptr);
}

int fetch_and_op(const void* origin, void* result, ompi_datatype_t* type, int rank,
                 ptrdiff_t displacement, ompi_op_t* op, ompi_win_t* handle) noexcept {
    if (!type) __builtin_unreachable();
    return update(handle, rank, displacement, op,
                  {{origin, 1, type}, {result, 1, type}, {nullptr, 1, type}});
}

int compare_and_swap(const void* origin, const void* compare, void* result, ompi_datatype_t* type,
                     int rank, ptrdiff_t displacement, ompi_win_t* handle) noexcept {
    constexpr size_t kLargest = 32;
    const size_t size = type->super.size;
    if (!ompi_datatype_is_predefined(type) || !is_contiguous(type, 1) || size > kLargest)
        return MPI_ERR_TYPE;
    std::array<std::byte, 2 * kLargest> both;
    gpu::Accelerator* accelerator = module_of(handle).accelerator;
    const auto take = [&](std::byte* to, const void* from) {
        accelerator ? accelerator->copy(to, from, size) : copy_short(to, from, size);
    };
    take(both.data(), origin);
    take(&both[size], compare);
    Operation operation{.rank = static_cast<uint32_t>(rank),
                        .displacement = displacement,
                        .target = {0, size},
                        .origin = {reinterpret_cast<uintptr_t>(both.data()), 2 * size},
                        .result = {reinterpret_cast<uintptr_t>(result), size},
                        .op = Op::kCompareSwap,
                        .element = element_of(type),
                        .fetches = true,
                        .atomic = true};
    const auto mark = accelerator ? mark_if_on_gpu(operation.result, *accelerator) : nullptr;
    return run(module_of(handle), operation, nullptr);
}

int attach(ompi_win_t* handle, void* base, size_t size) noexcept {
    if (handle->w_flavor != MPI_WIN_FLAVOR_DYNAMIC) return MPI_ERR_RMA_FLAVOR;
    return to_mpi(module_of(handle).window->attach(base, size));
}

int detach(ompi_win_t* handle, const void* base) noexcept {
    if (handle->w_flavor != MPI_WIN_FLAVOR_DYNAMIC) return MPI_ERR_RMA_FLAVOR;
    return to_mpi(module_of(handle).window->detach(base));
}

}  // namespace

void set_operations(ompi_osc_base_module_t& module) {
    module.osc_win_attach = attach;
    module.osc_win_detach = detach;
    module.osc_put = put;
    module.osc_get = get;
    module.osc_accumulate = accumulate;
    module.osc_get_accumulate = get_accumulate;
    module.osc_fetch_and_op = fetch_and_op;
    module.osc_compare_and_swap = compare_and_swap;
    module.osc_rput = rput;
    module.osc_rget = rget;
    module.osc_raccumulate = raccumulate;
    module.osc_rget_accumulate = rget_accumulate;
}

}  // namespace openib::osc
