#include "btl_openib/window/reduce.h"

#include <cstring>
#include <type_traits>

#include "btl_openib/base/bytes.h"

namespace openib::window {
namespace {

#ifdef __SIZEOF_FLOAT128__
using Quad = __float128;
#else
using Quad = long double;  // which is IEEE binary128 wherever the other is missing
#endif

template <class Part>
struct Complex {
    Part real;
    Part imaginary;
};

template <class Value, class Index>
struct [[gnu::packed]] Located {
    Value value;
    Index index;
};

template <class T, auto kCombine, size_t kLanes>
[[gnu::always_inline]] inline void combine_lanes(std::byte* memory, const std::byte* operand) {
    T left[kLanes];
    T right[kLanes];
    std::memcpy(left, memory, sizeof left);
    std::memcpy(right, operand, sizeof right);
    for (size_t lane = 0; lane < kLanes; ++lane) left[lane] = kCombine(left[lane], right[lane]);
    std::memcpy(memory, left, sizeof left);
}

// The groups of a fixed length become vector instructions.
template <class T, auto kCombine>
void combine_all(std::byte* memory, const std::byte* operand, size_t size) {
    constexpr size_t kVector = 16;
    size_t at = 0;
    if constexpr (kVector % sizeof(T) == 0 && sizeof(T) < kVector) {
        for (; at + kVector <= size; at += kVector)
            combine_lanes<T, kCombine, kVector / sizeof(T)>(memory + at, operand + at);
    }
    for (; at < size; at += sizeof(T)) combine_lanes<T, kCombine, 1>(memory + at, operand + at);
}

template <class T, auto kCombine>
constexpr void define(ElementKernels& kernels, Op op) {
    kernels.by_op[static_cast<size_t>(op)] = combine_all<T, kCombine>;
}

constexpr ElementKernels opaque_kernels(uint32_t size) {
    ElementKernels kernels{size};
    kernels.by_op[static_cast<size_t>(Op::kNoOp)] = [](std::byte*, const std::byte*, size_t) {};
    kernels.by_op[static_cast<size_t>(Op::kReplace)] = [](std::byte* to, const std::byte* from,
                                                          size_t n) { copy_short(to, from, n); };
    kernels.by_op[static_cast<size_t>(Op::kCompareSwap)] = [](std::byte* to, const std::byte* from,
                                                              size_t n) {
        if (std::memcmp(to, from + n, n) == 0) copy_short(to, from, n);
    };
    return kernels;
}

// clang-format off
template <class T> T larger(T a, T b) { return a > b ? a : b; }
template <class T> T smaller(T a, T b) { return a < b ? a : b; }
template <class T> T sum(T a, T b) { return a + b; }
template <class T> T product(T a, T b) { return a * b; }
// Without the 1U, two 16-bit values would overflow an int.
template <class T> T wrapping_product(T a, T b) { return 1U * a * b; }
template <class T> T both(T a, T b) { return a && b; }
template <class T> T either(T a, T b) { return a || b; }
template <class T> T only_one(T a, T b) { return !a != !b; }
template <class T> T bit_and(T a, T b) { return a & b; }
template <class T> T bit_or(T a, T b) { return a | b; }
template <class T> T bit_xor(T a, T b) { return a ^ b; }
// clang-format on

template <class T>
T complex_sum(T a, T b) {
    return {sum(a.real, b.real), sum(a.imaginary, b.imaginary)};
}

template <class T>
T complex_product(T a, T b) {
    using Part = decltype(T::real);
    return {static_cast<Part>(a.real * b.real - a.imaginary * b.imaginary),
            static_cast<Part>(a.real * b.imaginary + a.imaginary * b.real)};
}

template <class T, bool kLargest>
T extreme(T a, T b) {
    if (a.value == b.value) return b.index < a.index ? b : a;
    return (kLargest ? b.value > a.value : b.value < a.value) ? b : a;
}

// All but the comparisons work on the unsigned type, whose overflow is defined.
template <class T, class Bits>
constexpr ElementKernels integer_kernels() {
    ElementKernels kernels = opaque_kernels(sizeof(T));
    define<T, larger<T>>(kernels, Op::kMax);
    define<T, smaller<T>>(kernels, Op::kMin);
    define<Bits, sum<Bits>>(kernels, Op::kSum);
    define<Bits, wrapping_product<Bits>>(kernels, Op::kProduct);
    define<Bits, both<Bits>>(kernels, Op::kLogicalAnd);
    define<Bits, either<Bits>>(kernels, Op::kLogicalOr);
    define<Bits, only_one<Bits>>(kernels, Op::kLogicalXor);
    define<Bits, bit_and<Bits>>(kernels, Op::kBitAnd);
    define<Bits, bit_or<Bits>>(kernels, Op::kBitOr);
    define<Bits, bit_xor<Bits>>(kernels, Op::kBitXor);
    return kernels;
}

template <class T>
constexpr ElementKernels real_kernels() {
    ElementKernels kernels = opaque_kernels(sizeof(T));
    define<T, larger<T>>(kernels, Op::kMax);
    define<T, smaller<T>>(kernels, Op::kMin);
    define<T, sum<T>>(kernels, Op::kSum);
    define<T, product<T>>(kernels, Op::kProduct);
    return kernels;
}

template <class Part, class T = Complex<Part>>
constexpr ElementKernels complex_kernels() {
    ElementKernels kernels = opaque_kernels(sizeof(T));
    define<T, complex_sum<T>>(kernels, Op::kSum);
    define<T, complex_product<T>>(kernels, Op::kProduct);
    return kernels;
}

template <class Value, class Index, class T = Located<Value, Index>>
constexpr ElementKernels pair_kernels() {
    ElementKernels kernels = opaque_kernels(sizeof(T));
    define<T, extreme<T, true>>(kernels, Op::kMaxLoc);
    define<T, extreme<T, false>>(kernels, Op::kMinLoc);
    return kernels;
}

// Open MPI offers 16-bit floats only where the compiler has them.
#ifdef __FLT16_MAX__
#ifdef __aarch64__
using Half = __fp16;  // before GCC 13, only C has _Float16 there
#else
using Half = _Float16;
#endif
constexpr ElementKernels kHalfKernels = real_kernels<Half>();
constexpr ElementKernels kComplexHalfKernels = complex_kernels<Half>();
#else
constexpr ElementKernels kHalfKernels = opaque_kernels(2);
constexpr ElementKernels kComplexHalfKernels = opaque_kernels(4);
#endif

}  // namespace

// In the order of Element.
constinit const std::array<ElementKernels, static_cast<size_t>(Element::kCount)> kElementKernels = {
    opaque_kernels(1),
    integer_kernels<int8_t, uint8_t>(),
    integer_kernels<int16_t, uint16_t>(),
    integer_kernels<int32_t, uint32_t>(),
    integer_kernels<int64_t, uint64_t>(),
    integer_kernels<__int128_t, __uint128_t>(),
    integer_kernels<uint8_t, uint8_t>(),
    integer_kernels<uint16_t, uint16_t>(),
    integer_kernels<uint32_t, uint32_t>(),
    integer_kernels<uint64_t, uint64_t>(),
    kHalfKernels,
    real_kernels<float>(),
    real_kernels<double>(),
    real_kernels<long double>(),
    real_kernels<Quad>(),
    kComplexHalfKernels,
    complex_kernels<float>(),
    complex_kernels<double>(),
    complex_kernels<long double>(),
    complex_kernels<Quad>(),
    pair_kernels<int16_t, int32_t>(),
    pair_kernels<int32_t, int32_t>(),
    pair_kernels<int64_t, int32_t>(),
    pair_kernels<float, int32_t>(),
    pair_kernels<double, int32_t>(),
    pair_kernels<long double, int32_t>(),
    pair_kernels<float, float>(),
    pair_kernels<double, double>(),
};

}  // namespace openib::window
