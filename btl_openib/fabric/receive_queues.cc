#include "btl_openib/fabric/receive_queues.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>

#include "btl_openib/base/error.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/base/text.h"

namespace openib {
namespace {

constexpr std::array kPerPeerFields = {"size", "buffers", "low watermark", "credit window",
                                       "reserve"};
constexpr std::array kSharedFields = {"size",          "buffers",         "low watermark",
                                      "pending sends", "initial buffers", "limit"};
enum Field { kSize, kBuffers, kLowWatermark, kCreditWindow, kInitialBuffers, kLimit };

constexpr uint32_t kDefaultBuffers = 256;
constexpr uint32_t kLargestField = 0x7fffffff;

struct Entry {
    bool extended = false;  // type X
    ReceiveLayout layout;
};

Entry parse_entry(std::string_view text) {
    const auto refuse = [text](const std::string& why) {
        return Error(fmt::format("entry {}: {}", quote(text), why));
    };
    const auto fields = split_fields(text, ',');
    const std::string type = to_lower(fields[0]);
    if (type != "p" && type != "s" && type != "x")
        throw refuse(fmt::format("the type is {}, not P, S or X", quote(fields[0])));

    const bool shared = type != "p";
    std::span<const char* const> names = kPerPeerFields;
    if (shared) names = kSharedFields;
    if (fields.size() < 3 || fields.size() > names.size() + 1)
        throw refuse(fmt::format("the type must be followed by 2 to {} fields ({}), not {}",
                                 names.size(), fmt::join(names, ", "), fields.size() - 1));

    std::array<std::optional<uint32_t>, kSharedFields.size()> values;
    for (size_t i = 1; i < fields.size(); ++i) {
        if (fields[i].empty()) continue;
        const auto number = parse_decimal(fields[i]);
        if (!number || *number > kLargestField)
            throw refuse(fmt::format("the {} field is {}, not a whole number up to {}",
                                     names[i - 1], quote(fields[i]), kLargestField));
        values[i - 1] = static_cast<uint32_t>(*number);
    }

    const uint32_t size = values[kSize].value_or(0);
    const uint32_t buffers = values[kBuffers].value_or(kDefaultBuffers);
    if (size == 0) throw refuse("the size field must be above 0");
    if (buffers == 0) throw refuse("the buffers field must be above 0");
    if (values[kLowWatermark].value_or(0) >= buffers)
        throw refuse(fmt::format("the low watermark field must be below the {} buffers", buffers));
    if (!shared && values[kCreditWindow] == 0U)
        throw refuse("the credit window field must be above 0");
    for (const Field field : {kInitialBuffers, kLimit})
        if (shared && values[field].value_or(0) > buffers)
            throw refuse(
                fmt::format("the {} field must not exceed the {} buffers", names[field], buffers));

    const uint32_t initial = shared ? values[kInitialBuffers].value_or(buffers / 4) : buffers;
    return {.extended = type == "x",
            .layout = {.shared = shared,
                       .payload_size = std::clamp(size, kMinReceivePayload, kMaxReceivePayload),
                       .count = buffers,
                       .initial_count = std::max(initial, 1U)}};
}

}  // namespace

ReceiveLayout parse_receive_queues(std::string_view text) {
    std::optional<Entry> last;
    for (const auto entry_text : split_fields(bare_value(text), ':')) {
        if (entry_text.empty()) continue;
        const Entry entry = parse_entry(entry_text);
        if (last && last->extended != entry.extended)
            throw Error(
                fmt::format("entry {}: type X cannot be mixed with P or S", quote(entry_text)));
        last = entry;
    }
    if (!last) throw Error("there is no entry; one looks like S,65536,256");
    return last->layout;
}

}  // namespace openib
