#include "tests/mpi/window_types.h"

#include <stdlib.h>
#include <string.h>

TestWindow open_test_window(WindowKind kind, MPI_Aint bytes) {
    TestWindow window = {.kind = kind, .starts = calloc(job.size, sizeof(MPI_Aint))};
    if (kind != kAllocated) window.memory = allocate_buffer(bytes);
    if (kind == kAllocated) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window.memory, &window.handle);
    } else if (kind == kCreated) {
        MPI_Win_create(window.memory, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window.handle);
    } else {
        MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window.handle);
        MPI_Win_attach(window.handle, window.memory, bytes);
        MPI_Get_address(window.memory, &window.starts[job.rank]);
    }
    close_view(memset(open_view(window.memory, bytes), 0, bytes), window.memory, bytes);
    MPI_Allgather(MPI_IN_PLACE, 1, MPI_AINT, window.starts, 1, MPI_AINT, MPI_COMM_WORLD);
    return window;
}

void close_test_window(TestWindow* window) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (window->kind == kDynamic) MPI_Win_detach(window->handle, window->memory);
    MPI_Win_free(&window->handle);
    if (window->kind != kAllocated) free_buffer(window->memory);
    free(window->starts);
}

// clang-format off
#define SCALAR(type, kind, form, size) {#type, type, kind, size, {form, size, 0}, {kAbsent, 0, 0}}
#define COMPLEX(type, part) {#type, type, kComplex, 2 * (part), {kFloating, part, 0}, {kFloating, part, part}}
#define PAIR(type, form, size, index_form, index_size, index_at, extent) \
    {#type, type, kPair, extent, {form, size, 0}, {index_form, index_size, index_at}}

const BasicType kBasicTypes[] = {
    SCALAR(MPI_SIGNED_CHAR, kInteger, kSigned, 1),  SCALAR(MPI_UNSIGNED_CHAR, kInteger, kUnsigned, 1),
    SCALAR(MPI_SHORT, kInteger, kSigned, 2),        SCALAR(MPI_UNSIGNED_SHORT, kInteger, kUnsigned, 2),
    SCALAR(MPI_INT, kInteger, kSigned, 4),          SCALAR(MPI_UNSIGNED, kInteger, kUnsigned, 4),
    SCALAR(MPI_LONG, kInteger, kSigned, 8),         SCALAR(MPI_UNSIGNED_LONG, kInteger, kUnsigned, 8),
    SCALAR(MPI_LONG_LONG, kInteger, kSigned, 8),    SCALAR(MPI_UNSIGNED_LONG_LONG, kInteger, kUnsigned, 8),
    SCALAR(MPI_INT8_T, kInteger, kSigned, 1),       SCALAR(MPI_UINT8_T, kInteger, kUnsigned, 1),
    SCALAR(MPI_INT16_T, kInteger, kSigned, 2),      SCALAR(MPI_UINT16_T, kInteger, kUnsigned, 2),
    SCALAR(MPI_INT32_T, kInteger, kSigned, 4),      SCALAR(MPI_UINT32_T, kInteger, kUnsigned, 4),
    SCALAR(MPI_INT64_T, kInteger, kSigned, 8),      SCALAR(MPI_UINT64_T, kInteger, kUnsigned, 8),
    SCALAR(MPI_AINT, kIndex, kSigned, 8),           SCALAR(MPI_OFFSET, kIndex, kSigned, 8),
    SCALAR(MPI_COUNT, kIndex, kSigned, 8),          SCALAR(MPI_INTEGER, kIndex, kSigned, 4),
    SCALAR(MPI_INTEGER2, kIndex, kSigned, 2),       SCALAR(MPI_INTEGER8, kIndex, kSigned, 8),
    SCALAR(MPI_FLOAT, kReal, kFloating, 4),         SCALAR(MPI_DOUBLE, kReal, kFloating, 8),
    SCALAR(MPI_LONG_DOUBLE, kReal, kFloating, 16),  SCALAR(MPI_REAL, kReal, kFloating, 4),
    SCALAR(MPI_REAL8, kReal, kFloating, 8),         SCALAR(MPI_DOUBLE_PRECISION, kReal, kFloating, 8),
    SCALAR(MPI_C_BOOL, kLogical, kUnsigned, 1),     SCALAR(MPI_LOGICAL, kLogical, kSigned, 4),
    SCALAR(MPI_BYTE, kByte, kUnsigned, 1),
    COMPLEX(MPI_C_FLOAT_COMPLEX, 4),                COMPLEX(MPI_C_DOUBLE_COMPLEX, 8),
    COMPLEX(MPI_C_LONG_DOUBLE_COMPLEX, 16),         COMPLEX(MPI_DOUBLE_COMPLEX, 8),
    PAIR(MPI_SHORT_INT, kSigned, 2, kSigned, 4, 4, 8),
    PAIR(MPI_2INT, kSigned, 4, kSigned, 4, 4, 8),
    PAIR(MPI_2INTEGER, kSigned, 4, kSigned, 4, 4, 8),
    PAIR(MPI_LONG_INT, kSigned, 8, kSigned, 4, 8, 16),
    PAIR(MPI_FLOAT_INT, kFloating, 4, kSigned, 4, 4, 8),
    PAIR(MPI_DOUBLE_INT, kFloating, 8, kSigned, 4, 8, 16),
    PAIR(MPI_LONG_DOUBLE_INT, kFloating, 16, kSigned, 4, 16, 32),
    PAIR(MPI_2REAL, kFloating, 4, kFloating, 4, 4, 8),
    PAIR(MPI_2DOUBLE_PRECISION, kFloating, 8, kFloating, 8, 8, 16),
};
// clang-format on
const int kBasicTypeCount = COUNT_OF(kBasicTypes);

enum { kWhole = kInteger | kIndex };

const Operator kOperators[] = {
    {MPI_REPLACE, -1},
    {MPI_NO_OP, -1},
    {MPI_SUM, kWhole | kReal | kComplex},
    {MPI_PROD, kWhole | kReal | kComplex},
    {MPI_MAX, kWhole | kReal},
    {MPI_MIN, kWhole | kReal},
    {MPI_LAND, kInteger | kLogical},
    {MPI_LOR, kInteger | kLogical},
    {MPI_LXOR, kInteger | kLogical},
    {MPI_BAND, kWhole | kByte},
    {MPI_BOR, kWhole | kByte},
    {MPI_BXOR, kWhole | kByte},
    {MPI_MAXLOC, kPair},
    {MPI_MINLOC, kPair},
};
const int kOperatorCount = COUNT_OF(kOperators);

typedef union {
    uint64_t bits;
    float single;
    double twice;
    long double longest;
} Number;

// A long double holds every 64-bit integer exactly.
static long double load(Field field, const char* element) {
    Number number = {0};
    memcpy(&number, element + field.offset, field.size);
    if (field.form == kFloating)
        return field.size == 4 ? number.single : field.size == 8 ? number.twice : number.longest;
    if (field.form != kSigned) return number.bits;
    const int spare = 64 - 8 * field.size;
    return (int64_t)(number.bits << spare) >> spare;
}

static uint64_t bits_of(long double value) {
    return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
}

static void store(Field field, char* element, long double value) {
    Number number;
    memset(&number, 0, sizeof number);
    if (field.form != kFloating) {
        number.bits = bits_of(value);
    } else if (field.size == 4) {
        number.single = (float)value;
    } else if (field.size == 8) {
        number.twice = (double)value;
    } else {
        number.longest = value;
    }
    memcpy(element + field.offset, &number, field.size);
}

void set_element(const BasicType* basic, char* element, int first, int second) {
    store(basic->first, element, basic->kind == kLogical ? first > 0 : first);
    store(basic->second, element, second);
}

void copy_element(const BasicType* basic, char* to, const char* from) {
    memcpy(to, from, basic->first.size);
    memcpy(to + basic->second.offset, from + basic->second.offset, basic->second.size);
}

static uint64_t combine_bits(MPI_Op op, uint64_t a, uint64_t b) {
    if (op == MPI_SUM) return a + b;
    if (op == MPI_PROD) return a * b;
    if (op == MPI_LAND) return a && b;
    if (op == MPI_LOR) return a || b;
    if (op == MPI_LXOR) return !a != !b;
    return op == MPI_BAND ? a & b : op == MPI_BOR ? a | b : a ^ b;
}

void combine_element(const BasicType* basic, MPI_Op op, char* element, const char* operand) {
    const long double a = load(basic->first, element), b = load(basic->first, operand);
    const long double i = load(basic->second, element), j = load(basic->second, operand);
    const bool largest = op == MPI_MAX || op == MPI_MAXLOC;
    if (op == MPI_NO_OP) return;
    if (op == MPI_REPLACE) {
        copy_element(basic, element, operand);
    } else if (largest || op == MPI_MIN || op == MPI_MINLOC) {
        if (a == b ? j < i : (b > a) == largest) copy_element(basic, element, operand);
    } else if (basic->first.form == kFloating) {
        store(basic->first, element, op == MPI_SUM ? a + b : a * b - i * j);
        store(basic->second, element, op == MPI_SUM ? i + j : a * j + i * b);
    } else {
        store(basic->first, element, combine_bits(op, bits_of(a), bits_of(b)));
    }
}

bool same_elements(const BasicType* basic, const char* one, const char* other, int bytes) {
    for (int at = 0; at < bytes; at += basic->extent) {
        if (memcmp(one + at, other + at, basic->extent) == 0) continue;
        char element[32];
        memcpy(element, one + at, basic->extent);
        copy_element(basic, element, other + at);
        if (memcmp(element, other + at, basic->extent) != 0 ||
            load(basic->first, one + at) != load(basic->first, other + at) ||
            load(basic->second, one + at) != load(basic->second, other + at))
            return false;
    }
    return true;
}
