#include "opal/mca/common/openib/parameter_values.h"

#include <fmt/format.h>

#include <bit>
#include <charconv>
#include <cmath>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"

namespace openib {
namespace {

bool remove_suffix(std::string_view& text, std::string_view suffix) {
    if (!text.ends_with(suffix)) return false;
    text = trim(text.substr(0, text.size() - suffix.size()));
    return true;
}

std::optional<int64_t> parse_scaled(std::string_view text) {
    if (const auto plain = parse_integer(text)) return plain;
    const std::string lower = to_lower(text);
    std::string_view digits = lower;
    const bool binary = remove_suffix(digits, "ib");
    if (!binary) remove_suffix(digits, "b");
    const int shift = remove_suffix(digits, "k")   ? 10
                      : remove_suffix(digits, "m") ? 20
                      : remove_suffix(digits, "g") ? 30
                                                   : 0;
    const auto count = parse_integer(digits);
    int64_t scaled = 0;
    if (!count || (binary && shift == 0) ||
        __builtin_mul_overflow(*count, int64_t{1} << shift, &scaled)) {
        return std::nullopt;
    }
    return scaled;
}

}  // namespace

void read_value(std::string_view full_name, std::string_view text,
                const std::function<void(std::string_view)>& read) {
    const std::string_view value = bare_value(text);
    if (value.empty()) return;
    try {
        read(value);
    } catch (const Error& error) {
        throw Error(fmt::format("{} is {}: {}", full_name, quote(value), error.what()));
    }
}

int64_t read_number(std::string_view text, int64_t least, int64_t most) {
    const auto number = parse_scaled(text);
    if (number && *number >= least && *number <= most) return *number;
    if (most == INT64_MAX) throw Error(fmt::format("expected a whole number, {} or more", least));
    throw Error(fmt::format("expected a whole number from {} to {}", least, most));
}

bool read_flag(std::string_view text) {
    if (const auto flag = parse_boolean(text)) return *flag;
    // Open MPI's own flags take these too.
    const std::string word = to_lower(text);
    if (word == "t" || word == "y" || word == "enabled") return true;
    if (word == "f" || word == "n" || word == "disabled") return false;
    throw Error("expected true or false (or 1 or 0)");
}

int read_flag_or_auto(std::string_view text) {
    if (equal_ignoring_case(text, "auto") || parse_integer(text).value_or(0) < 0) return -1;
    try {
        return read_flag(text) ? 1 : 0;
    } catch (const Error&) {
        throw Error("expected -1 (auto), 0 or 1");
    }
}

std::chrono::milliseconds read_seconds(std::string_view text) {
    constexpr double kMostSeconds = 1e7;
    const std::string lower = to_lower(text);
    std::string_view digits = lower;
    const bool in_milliseconds = remove_suffix(digits, "ms");
    if (!in_milliseconds) remove_suffix(digits, "s");
    double number = 0;
    const char* end = digits.data() + digits.size();
    const auto parsed = std::from_chars(digits.data(), end, number);
    const double milliseconds = in_milliseconds ? number : number * 1000;
    const bool in_range = milliseconds >= 0 && milliseconds <= kMostSeconds * 1000;  // not NaN
    if (parsed.ec != std::errc{} || parsed.ptr != end || !in_range) {
        throw Error(
            fmt::format("expected seconds from 0 to {:.0f}, such as 8 or 0.5", kMostSeconds));
    }
    return std::chrono::milliseconds(std::llround(milliseconds));
}

uint32_t read_mtu(std::string_view text) {
    const int64_t number = parse_scaled(text).value_or(-1);
    if (number == 0) return 0;
    if (number >= 1 && number <= 5) return 128U << number;
    if (number >= 256 && number <= 4096 && std::has_single_bit(static_cast<uint64_t>(number))) {
        return number;
    }
    throw Error("expected 256, 512, 1024, 2048 or 4096 (or the codes 1 to 5)");
}

DeviceType read_device_type(std::string_view text) {
    const std::string word = to_lower(text);
    if (word == "all") return DeviceType::kAll;
    if (word == "ib" || word == "infiniband") return DeviceType::kInfiniBand;
    if (word == "iw" || word == "iwarp") return DeviceType::kIwarp;
    throw Error("expected all, infiniband (ib, which covers RoCE) or iwarp (iw)");
}

Backend read_backend(std::string_view text) {
    for (const Backend backend : {Backend::kClassic, Backend::kExtended, Backend::kDirect}) {
        if (equal_ignoring_case(text, name_of(backend))) return backend;
    }
    if (equal_ignoring_case(text, "auto")) return Backend::kDirect;
    throw Error("expected auto, classic, extended or direct");
}

AtomicsMode read_atomics_mode(std::string_view text) {
    if (equal_ignoring_case(text, "auto")) return AtomicsMode::kAuto;
    if (equal_ignoring_case(text, "software")) return AtomicsMode::kSoftware;
    if (equal_ignoring_case(text, "adapter")) return AtomicsMode::kAdapter;
    throw Error("expected auto, software or adapter");
}

unsigned read_carriers(std::string_view text) {
    unsigned carriers = 0;
    for (const std::string& entry : split_list(text)) {
        const std::string name = to_lower(entry);
        if (name == "udcm") {
            carriers |= static_cast<unsigned>(CarrierKind::kDatagram);
        } else if (name == "rdmacm") {
            carriers |= static_cast<unsigned>(CarrierKind::kRdmacm);
        } else if (name == "pmix") {
            carriers |= static_cast<unsigned>(CarrierKind::kNameService);
        } else {
            throw Error(fmt::format("{} is not one of udcm, rdmacm and pmix", quote(entry)));
        }
    }
    return carriers;
}

}  // namespace openib
