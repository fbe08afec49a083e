#include "ompi/mca/osc/openib/hints.h"

#include <algorithm>
#include <bit>

namespace openib::osc {
namespace {

constexpr const char* kAdapterAtomicsKey = "openib_adapter_atomics";
constexpr size_t kCacheLine = 64;
constexpr size_t kLargestAlignment = size_t{1} << 40;

// Open MPI 4.1 declares these strings without const.
char* writable(const char* text) { return const_cast<char*>(text); }

// The key is MPI 4's.
size_t alignment_hint([[maybe_unused]] opal_info_t* info) {
    size_t alignment = 0;
#if OMPI_MAJOR_VERSION > 4
    ompi_osc_base_set_memory_alignment(info, &alignment);
#endif
    return alignment;
}

}  // namespace

Hints read_hints(opal_info_t* info, AtomicsMode atomics) {
    Hints hints{atomics == AtomicsMode::kAdapter, kCacheLine};
    if (!info) return hints;
    bool value = false;
    int given = 0;
    opal_info_get_bool(info, writable(kAdapterAtomicsKey), &value, &given);
    if (given && atomics != AtomicsMode::kSoftware) hints.adapter_atomics = value;
    hints.alignment =
        std::bit_ceil(std::clamp(alignment_hint(info), kCacheLine, kLargestAlignment));
    return hints;
}

// Accumulates are ordered and atomic, and locks work, whatever the program gives up.
void publish_hints(ompi_win_t* handle, bool adapter_atomics) {
    const auto subscribe = [handle](const char* key, const char* usual,
                                    opal_key_interest_callback_t* callback) {
        opal_infosubscribe_subscribe(&handle->super, writable(key), writable(usual), callback);
    };
    const auto accept = [](opal_infosubscriber_t*, auto /*key*/, auto value) { return value; };
    subscribe("no_locks", "false", accept);
    subscribe("accumulate_ordering", "rar,raw,war,waw", accept);
    subscribe("accumulate_ops", "same_op_no_op", accept);
    subscribe("same_size", "false", accept);
    subscribe("same_disp_unit", "false", accept);

    // It cannot change later. 4.1 would report what this rank asked for, and not what all agreed.
    if (opal_info_t* info = handle->super.s_info; info && !adapter_atomics)
        opal_info_delete(info, kAdapterAtomicsKey);
    opal_key_interest_callback_t* on = [](opal_infosubscriber_t*, auto /*key*/, auto value) {
        return static_cast<decltype(value)>(writable("true"));
    };
    opal_key_interest_callback_t* off = [](opal_infosubscriber_t*, auto /*key*/, auto value) {
        return static_cast<decltype(value)>(writable("false"));
    };
    subscribe(kAdapterAtomicsKey, "false", adapter_atomics ? on : off);
}

}  // namespace openib::osc
