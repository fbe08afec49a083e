#include "btl_openib/fabric/device_files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"
#include "btl_openib/fabric/receive_queues.h"

namespace openib {
namespace {

constexpr size_t kLongestExcerpt = 60;
constexpr size_t kLongestReason = 300;
constexpr size_t kMostListed = 10;

std::string shortened(std::string_view text, size_t length) {
    return std::string(text.substr(0, length)) + (text.size() > length ? "..." : "");
}

std::string excerpt(std::string_view text) { return quote(shortened(text, kLongestExcerpt)); }

// Whether a ';' after this text starts a comment. Only the last character, of up to three bytes,
// is looked at.
bool after_blank(std::string_view before) {
    for (size_t length = 1; length <= std::min<size_t>(3, before.size()); ++length)
        if (trim(before.substr(before.size() - length)).empty()) return true;
    return before.empty();
}

// The trimmed lines without their comments.
std::vector<std::string> uncommented_lines(std::string_view text, std::string_view file_name) {
    std::vector<std::string> lines(1);
    size_t block_line = 0;  // where the open /* stands
    bool to_line_end = false;
    bool in_label = false;  // a section's label may hold slashes
    for (size_t i = 0; i < text.size(); ++i) {
        const std::string_view rest = text.substr(i);
        if (rest.starts_with("\r\n")) continue;
        if (rest[0] == '\n' || rest[0] == '\r') {
            lines.emplace_back();
            to_line_end = in_label = false;
        } else if (block_line != 0) {
            if (!rest.starts_with("*/")) continue;
            block_line = 0;
            ++i;
        } else if (to_line_end) {
            continue;
        } else if (!in_label && rest.starts_with("/*")) {
            block_line = lines.size();
            ++i;
        } else if (!in_label && (rest[0] == '#' || rest.starts_with("//") ||
                                 (rest[0] == ';' && after_blank(lines.back())))) {
            to_line_end = true;
        } else {
            if (rest[0] == '[' || rest[0] == ']') in_label = rest[0] == '[';
            lines.back() += rest[0];
        }
    }
    if (block_line != 0)
        throw Error(fmt::format("{}, line {}: this /* comment is never closed", quote(file_name),
                                block_line));
    for (std::string& line : lines) line = std::string(trim(line));
    return lines;
}

struct Assignment {
    std::string_view key;
    std::string_view value;
};

// Nothing for an empty line or a section's label.
std::optional<Assignment> parse_line(std::string_view line) {
    if (line.empty() || (line.starts_with('[') && line.ends_with(']'))) return std::nullopt;
    const size_t separator = line.find_first_of("=:");
    if (line.starts_with('[') || separator == std::string_view::npos)
        throw Error(fmt::format("{} is neither [section] nor key = value", excerpt(line)));
    return Assignment{trim(line.substr(0, separator)), trim(line.substr(separator + 1))};
}

std::vector<uint32_t> parse_ids(std::string_view value) {
    std::vector<uint32_t> ids;
    for (const std::string& entry : split_list(value)) {
        const auto id = parse_integer(entry);
        if (!id || *id < 0 || *id > UINT32_MAX)
            throw Error(fmt::format("{} is not a number such as 4123 or 0x02c9", excerpt(entry)));
        ids.push_back(static_cast<uint32_t>(*id));
    }
    if (ids.empty()) throw Error("there is no value");
    return ids;
}

uint32_t parse_mtu(std::string_view value) {
    const int64_t bytes = parse_integer(value).value_or(0);
    if (bytes < 256 || bytes > 4096 || !std::has_single_bit(static_cast<uint32_t>(bytes)))
        throw Error(fmt::format("{} is not 256, 512, 1024, 2048 or 4096", excerpt(value)));
    return static_cast<uint32_t>(bytes);
}

uint32_t parse_inline_size(std::string_view value) {
    const auto bytes = parse_integer(value);
    if (!bytes || *bytes < -1 || *bytes > INT32_MAX)
        throw Error(fmt::format("{} is neither a byte count nor -1", excerpt(value)));
    return *bytes == -1 ? kDefaultInline : static_cast<uint32_t>(*bytes);
}

bool parse_switch(std::string_view value) {
    const auto on = parse_boolean(value);
    if (!on) throw Error(fmt::format("{} is neither 0 nor 1", excerpt(value)));
    return *on;
}

// False for an unknown key.
bool assign(DeviceSection& section, const std::string& key, std::string_view value) try {
    if (key == "vendor_id")
        section.vendors = parse_ids(value);
    else if (key == "vendor_part_id")
        section.parts = parse_ids(value);
    else if (key == "mtu")
        section.settings.mtu_bytes = parse_mtu(value);
    else if (key == "max_inline_data")
        section.settings.max_inline = parse_inline_size(value);
    else if (key == "use_eager_rdma")
        section.settings.use_rings = parse_switch(value);
    else if (key == "ignore_device")
        section.settings.ignore = parse_switch(value);
    else if (key == "receive_queues")
        section.settings.receives = parse_receive_queues(value);
    else if (key == "rdmacm_reject_causes_connect_error")
        parse_switch(value);  // a refused connection is retried whichever event reports it
    else
        return false;
    return true;
} catch (const Error& error) {
    throw Error(fmt::format("{}: {}", key, shortened(error.what(), kLongestReason)));
}

bool covers(const DeviceSection& section, uint32_t vendor, uint32_t part) {
    return std::count(section.vendors.begin(), section.vendors.end(), vendor) != 0 &&
           std::count(section.parts.begin(), section.parts.end(), part) != 0;
}

void overlay(DeviceSettings& settings, const DeviceSettings& later) {
    if (later.mtu_bytes) settings.mtu_bytes = later.mtu_bytes;
    if (later.max_inline) settings.max_inline = later.max_inline;
    if (later.use_rings) settings.use_rings = later.use_rings;
    if (later.ignore) settings.ignore = later.ignore;
    if (later.receives) settings.receives = later.receives;
}

}  // namespace

std::vector<DeviceSection> parse_device_file(std::string_view text, std::string_view file_name,
                                             Log& log) {
    if (text.size() > kLargestDeviceFile)
        throw Error(fmt::format("{} is larger than {} MiB, the limit for a device file.",
                                quote(file_name), kLargestDeviceFile >> 20));
    if (text.find('\0') != std::string_view::npos)
        throw Error(fmt::format("{} holds NUL bytes, as UTF-16 does. Save it as UTF-8 text.",
                                quote(file_name)));
    const auto lines = uncommented_lines(text, file_name);
    std::vector<DeviceSection> sections;
    std::vector<std::string> ignored;
    for (size_t number = 1; number <= lines.size(); ++number) {
        const std::string& line = lines[number - 1];
        try {
            const auto assignment = parse_line(line);
            if (line.starts_with('[')) sections.emplace_back().line = number;
            if (!assignment) continue;
            const auto& [key, value] = *assignment;
            if (sections.empty())
                throw Error(fmt::format("{} stands before the first [section]", excerpt(key)));
            if (!assign(sections.back(), to_lower(key), bare_value(value)))
                ignored.push_back(fmt::format("line {}: unknown key {}", number, excerpt(key)));
        } catch (const Error& error) {
            throw Error(fmt::format("{}, line {}: {}", quote(file_name), number, error.what()));
        }
    }
    for (const DeviceSection& section : sections)
        if (section.vendors.empty() || section.parts.empty())
            ignored.push_back(fmt::format(
                "line {}: the section needs both vendor_id and vendor_part_id", section.line));
    if (ignored.size() > kMostListed) {
        ignored[kMostListed] = fmt::format("and {} more", ignored.size() - kMostListed);
        ignored.resize(kMostListed + 1);
    }
    if (!ignored.empty())
        log.report(fmt::format("device-file-{}", file_name),
                   fmt::format("Ignored in {}: {}.", quote(file_name), fmt::join(ignored, "; ")));
    return sections;
}

std::vector<DeviceSection> read_device_files(std::string_view paths, Log& log) {
    std::vector<DeviceSection> sections;
    for (const std::string_view path : split_fields(bare_value(paths), ':')) {
        if (path.empty()) continue;
        std::ifstream file{std::string(path)};
        std::error_code failure(file ? 0 : errno, std::generic_category());
        if (!failure && std::filesystem::is_directory(path, failure))
            failure = std::make_error_code(std::errc::is_a_directory);
        if (failure) {
            log.report(fmt::format("device-file-{}", path),
                       fmt::format("btl_openib_device_param_files: cannot read {}: {}. Going on "
                                   "without it.",
                                   quote(path), failure.message()));
            continue;
        }
        // One byte past the limit shows that a file exceeds it, even one without an end.
        std::string text(kLargestDeviceFile + 1, '\0');
        file.read(text.data(), static_cast<std::streamsize>(text.size()));
        text.resize(file.gcount());
        const auto more = parse_device_file(text, path, log);
        sections.insert(sections.end(), more.begin(), more.end());
    }
    return sections;
}

DeviceSettings settings_for(const std::vector<DeviceSection>& sections, uint32_t vendor,
                            uint32_t part) {
    DeviceSettings settings;
    for (const DeviceSection& section : sections)
        if (covers(section, 0, 0)) overlay(settings, section.settings);
    for (const DeviceSection& section : sections)
        if (covers(section, vendor, part)) overlay(settings, section.settings);
    return settings;
}

}  // namespace openib
