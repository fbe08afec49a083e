#include "ompi/mca/osc/openib/datatypes.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "opal/mca/common/openib/convertor.h"

namespace openib::osc {
namespace {

using window::Element;
using window::Op;

LayoutHandle flatten(ompi_datatype_t* type) {
    auto layout = std::make_shared<window::Layout>();
    layout->extent = type->super.ub - type->super.lb;
    for_each_block(type->super, [&](int64_t offset, size_t length) {
        layout->append(offset, length);
        return true;
    });
    return layout;
}

// A family of predefined types, and the elements that its members can be. Sizes choose among them,
// since those of Fortran's types depend on the compiler.
struct Family {
    std::vector<const ompi_predefined_datatype_t*> members;
    std::vector<Element> elements;
};

const std::vector<Family>& families() {
    using enum Element;
    // clang-format off
    static const std::vector<Family> all = {
        {{&ompi_mpi_signed_char, &ompi_mpi_char, &ompi_mpi_short, &ompi_mpi_int, &ompi_mpi_long,
          &ompi_mpi_long_long_int, &ompi_mpi_int8_t, &ompi_mpi_int16_t, &ompi_mpi_int32_t,
          &ompi_mpi_int64_t, &ompi_mpi_aint, &ompi_mpi_offset, &ompi_mpi_count, &ompi_mpi_wchar,
          &ompi_mpi_integer, &ompi_mpi_integer1, &ompi_mpi_integer2, &ompi_mpi_integer4,
          &ompi_mpi_integer8, &ompi_mpi_integer16, &ompi_mpi_logical, &ompi_mpi_logical1,
          &ompi_mpi_logical2, &ompi_mpi_logical4, &ompi_mpi_logical8},
         {kInt8, kInt16, kInt32, kInt64, kInt128}},
        {{&ompi_mpi_unsigned_char, &ompi_mpi_unsigned_short, &ompi_mpi_unsigned,
          &ompi_mpi_unsigned_long, &ompi_mpi_unsigned_long_long, &ompi_mpi_uint8_t,
          &ompi_mpi_uint16_t, &ompi_mpi_uint32_t, &ompi_mpi_uint64_t, &ompi_mpi_byte,
          &ompi_mpi_character, &ompi_mpi_c_bool, &ompi_mpi_cxx_bool},
         {kUint8, kUint16, kUint32, kUint64}},
        {{&ompi_mpi_long_double}, {kLongDouble}},
        {{&ompi_mpi_float, &ompi_mpi_double, &ompi_mpi_real, &ompi_mpi_dblprec, &ompi_mpi_real2,
          &ompi_mpi_real4, &ompi_mpi_real8, &ompi_mpi_real16},
         {kHalf, kFloat, kDouble, kQuad}},
        {{&ompi_mpi_c_long_double_complex, &ompi_mpi_cxx_ldblcplex, &ompi_mpi_ldblcplex},
         {kComplexLongDouble}},
        {{&ompi_mpi_c_float_complex, &ompi_mpi_c_double_complex, &ompi_mpi_cxx_cplex,
          &ompi_mpi_cxx_dblcplex, &ompi_mpi_cplex, &ompi_mpi_dblcplex, &ompi_mpi_complex8,
          &ompi_mpi_complex16, &ompi_mpi_complex32},
         {kComplexFloat, kComplexDouble, kComplexQuad}},
        {{&ompi_mpi_short_int, &ompi_mpi_2int, &ompi_mpi_2integer, &ompi_mpi_long_int},
         {kShortInt, kIntInt, kLongInt}},
        {{&ompi_mpi_float_int, &ompi_mpi_double_int, &ompi_mpi_longdbl_int},
         {kFloatInt, kDoubleInt, kLongDoubleInt}},
        {{&ompi_mpi_2real, &ompi_mpi_2dblprec}, {kFloatFloat, kDoubleDouble}},
    };
    // clang-format on
    return all;
}

Element element_in(const Family& family, size_t size) {
    const auto found = std::ranges::find(family.elements, size, window::size_of);
    return found != family.elements.end() ? *found : Element::kOpaque;
}

}  // namespace

LayoutCache::~LayoutCache() {
    for (Entry& entry : entries_) {
        if (entry.type) OBJ_RELEASE(entry.type);
    }
}

LayoutHandle LayoutCache::find(ompi_datatype_t* type) {
    std::unique_lock hold(lock_);
    if (const auto found = std::ranges::find(entries_, type, &Entry::type);
        found != entries_.end()) {
        std::rotate(entries_.begin(), found, found + 1);
        return entries_.front().layout;
    }
    hold.unlock();
    LayoutHandle layout = flatten(type);
    // The program expects MPI_Type_free to call its attributes' delete functions.
    if (type->d_keyhash) return layout;
    OBJ_RETAIN(type);
    hold.lock();
    std::rotate(entries_.begin(), entries_.end() - 1, entries_.end());
    Entry evicted = std::exchange(entries_.front(), {type, layout});
    hold.unlock();
    if (evicted.type) OBJ_RELEASE(evicted.type);
    return layout;
}

// For the types of MPI_Type_create_f90_real and its like, which are copies, and for extensions.
Element search_element(const ompi_datatype_t* predefined) {
    const size_t size = predefined->super.size;
    for (const Family& family : families()) {
        for (const ompi_predefined_datatype_t* member : family.members) {
            if (member->dt.id == predefined->id && member->dt.super.size == size)
                return element_in(family, size);
        }
    }
    const int kind = predefined->super.flags & OMPI_DATATYPE_FLAG_DATA_TYPE;
    if (kind == OMPI_DATATYPE_FLAG_DATA_FLOAT && size == 2) return Element::kHalf;
    if (kind == OMPI_DATATYPE_FLAG_DATA_COMPLEX && size == 4) return Element::kComplexHalf;
    return Element::kOpaque;
}

void index_predefined_handles() {
    elements_by_handle.fill(Element::kCount);
    for (const Family& family : families()) {
        for (const ompi_predefined_datatype_t* member : family.members) {
            const size_t handle = member->dt.d_f_to_c_index;
            if (handle < elements_by_handle.size() && member->dt.super.size != 0)
                elements_by_handle[handle] = element_in(family, member->dt.super.size);
        }
    }
}

Op search_op(const ompi_op_t* wanted) {
    static const std::pair<const ompi_op_t*, Op> ops[] = {
        {MPI_NO_OP, Op::kNoOp},      {MPI_REPLACE, Op::kReplace}, {MPI_SUM, Op::kSum},
        {MPI_PROD, Op::kProduct},    {MPI_MAX, Op::kMax},         {MPI_MIN, Op::kMin},
        {MPI_LAND, Op::kLogicalAnd}, {MPI_LOR, Op::kLogicalOr},   {MPI_LXOR, Op::kLogicalXor},
        {MPI_BAND, Op::kBitAnd},     {MPI_BOR, Op::kBitOr},       {MPI_BXOR, Op::kBitXor},
        {MPI_MAXLOC, Op::kMaxLoc},   {MPI_MINLOC, Op::kMinLoc}};
    for (const auto& [handle, op] : ops) {
        if (handle == wanted) return op;
    }
    return Op::kCount;
}

}  // namespace openib::osc
