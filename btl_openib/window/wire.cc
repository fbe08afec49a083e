#include "btl_openib/window/wire.h"

#include <cstring>

namespace openib::window {
namespace {

bool runs_add_up(const Access& access) {
    uint64_t total = 0;
    for (const WireRun& run : std::span(access.runs, access.header.runs)) {
        const uint64_t bytes = uint64_t{run.length} * run.count;
        if (bytes == 0 || bytes > kMostAccessBytes) return false;
        total += bytes;
    }
    return total == access.header.size;
}

bool suits_its_operation(const AccessHeader& header) {
    const Op op = header.op();
    if (op >= Op::kCount || header.element >= Element::kCount) return false;
    if (op == Op::kCompareSwap) return header.runs == 0;
    return is_defined(op, header.element) && header.size % size_of(header.element) == 0;
}

}  // namespace

bool decode_accesses(ByteView body, AccessList& list) {
    list.count = list.fetched_bytes = 0;
    while (!body.empty()) {
        if (list.count == kMostAccesses || body.size() < sizeof(AccessHeader)) return false;
        Access& access = list.accesses[list.count++];
        AccessHeader& header = access.header;
        std::memcpy(&header, body.data(), sizeof header);
        const size_t operand_at = sizeof header + header.runs * sizeof(WireRun);
        const size_t length = operand_at + padded(operand_size(header.op(), header.size));
        if (header.size == 0 || header.size > kMostAccessBytes || header.runs > kMostRuns ||
            length > body.size() || !suits_its_operation(header)) {
            return false;
        }
        access.runs = reinterpret_cast<const WireRun*>(body.data() + sizeof header);
        access.operand = body.data() + operand_at;
        if (header.runs != 0 && !runs_add_up(access)) return false;
        if (header.fetches()) list.fetched_bytes += header.size;
        body = body.subspan(length);
    }
    return true;
}

}  // namespace openib::window
