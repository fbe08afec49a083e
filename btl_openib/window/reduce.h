// MPI's predefined operations, on packed elements at any alignment. They are pure functions, so the
// background thread may run them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace openib::window {

enum class Op : uint8_t {
    kNoOp,
    kReplace,
    kCompareSwap,
    kSum,
    kProduct,
    kMax,
    kMin,
    kLogicalAnd,
    kLogicalOr,
    kLogicalXor,
    kBitAnd,
    kBitOr,
    kBitXor,
    kMaxLoc,
    kMinLoc,
    kCount,
};

// A pair's value and index are packed with nothing between or after them.
enum class Element : uint8_t {
    kOpaque,  // bytes that can only be read, replaced and compared
    kInt8,
    kInt16,
    kInt32,
    kInt64,
    kInt128,
    kUint8,
    kUint16,
    kUint32,
    kUint64,
    kHalf,
    kFloat,
    kDouble,
    kLongDouble,
    kQuad,
    kComplexHalf,
    kComplexFloat,
    kComplexDouble,
    kComplexLongDouble,
    kComplexQuad,
    kShortInt,
    kIntInt,
    kLongInt,
    kFloatInt,
    kDoubleInt,
    kLongDoubleInt,
    kFloatFloat,
    kDoubleDouble,
    kCount,
};

// Combines `size` bytes of `operand` into `memory`.
using Kernel = void (*)(std::byte* memory, const std::byte* operand, size_t size);

struct ElementKernels {
    uint32_t size = 1;
    std::array<Kernel, static_cast<size_t>(Op::kCount)> by_op{};
};

extern const std::array<ElementKernels, static_cast<size_t>(Element::kCount)> kElementKernels;

inline uint32_t size_of(Element element) {
    return kElementKernels[static_cast<size_t>(element)].size;
}

// Null if the operation does not apply to the element.
inline Kernel kernel_of(Op op, Element element) {
    return kElementKernels[static_cast<size_t>(element)].by_op[static_cast<size_t>(op)];
}

inline bool is_defined(Op op, Element element) { return kernel_of(op, element) != nullptr; }

}  // namespace openib::window
