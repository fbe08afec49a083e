#include "btl_openib/base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>

namespace openib {
namespace {

constexpr std::array<std::string_view, 6> kBlanks = {" ",  "\t",       "\r",
                                                     "\n", "\xc2\xa0", "\xef\xbb\xbf"};

size_t leading_blank(std::string_view text) {
    for (const auto blank : kBlanks)
        if (text.starts_with(blank)) return blank.size();
    return 0;
}

size_t trailing_blank(std::string_view text) {
    for (const auto blank : kBlanks)
        if (text.ends_with(blank)) return blank.size();
    return 0;
}

bool joins_words(char letter) { return letter == ':' || letter == '/'; }

std::optional<uint64_t> parse_digits(std::string_view digits, int base) {
    uint64_t value = 0;
    const char* end = digits.data() + digits.size();
    const auto result = std::from_chars(digits.data(), end, value, base);
    if (result.ec != std::errc{} || result.ptr != end) return std::nullopt;
    return value;
}

std::string_view unquoted(std::string_view text) {
    const bool enclosed = text.size() >= 2 && (text.front() == '"' || text.front() == '\'') &&
                          text.find(text.front(), 1) == text.size() - 1;
    return enclosed ? trim(text.substr(1, text.size() - 2)) : text;
}

}  // namespace

std::string_view trim(std::string_view text) {
    while (const size_t length = leading_blank(text)) text.remove_prefix(length);
    while (const size_t length = trailing_blank(text)) text.remove_suffix(length);
    return text;
}

std::string_view bare_value(std::string_view text) {
    return unquoted(trim(text.substr(0, text.find('#'))));
}

std::string to_lower(std::string_view text) {
    std::string lower(text);
    for (char& letter : lower)
        if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    return lower;
}

bool equal_ignoring_case(std::string_view left, std::string_view right) {
    return to_lower(left) == to_lower(right);
}

std::vector<std::string_view> split_fields(std::string_view text, char separator) {
    std::vector<std::string_view> fields;
    for (;;) {
        const size_t end = text.find(separator);
        fields.push_back(trim(text.substr(0, end)));
        if (end == std::string_view::npos) return fields;
        text.remove_prefix(end + 1);
    }
}

std::vector<std::string> split_list(std::string_view text) {
    std::vector<std::string> entries;
    std::string entry;
    const auto end_entry = [&] {
        if (const auto bare = unquoted(entry); !bare.empty()) entries.emplace_back(bare);
        entry.clear();
    };
    bool after_blank = false;
    for (text = bare_value(text); !text.empty();) {
        const size_t blank = leading_blank(text);
        const char letter = text.front();
        if (letter == ',' || letter == ';') {
            end_entry();
        } else if (blank == 0) {
            if (after_blank && !entry.empty() && !joins_words(letter) && !joins_words(entry.back()))
                end_entry();
            entry += letter;
        }
        after_blank = blank != 0;
        text.remove_prefix(std::max<size_t>(blank, 1));
    }
    end_entry();
    return entries;
}

std::optional<uint64_t> parse_decimal(std::string_view text) {
    return parse_digits(trim(text), 10);
}

std::optional<int64_t> parse_integer(std::string_view text) {
    text = trim(text);
    const bool negative = text.starts_with('-');
    if (negative || text.starts_with('+')) text.remove_prefix(1);
    const bool hexadecimal = text.starts_with("0x") || text.starts_with("0X");
    const auto size = hexadecimal ? parse_digits(text.substr(2), 16)
                                  : parse_digits(text, text.starts_with('0') ? 8 : 10);
    if (!size || *size > uint64_t{std::numeric_limits<int64_t>::max()}) return std::nullopt;
    return negative ? -static_cast<int64_t>(*size) : static_cast<int64_t>(*size);
}

std::optional<bool> parse_boolean(std::string_view text) {
    const std::string word = to_lower(trim(text));
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
    if (const auto number = parse_integer(word)) return *number != 0;
    return std::nullopt;
}

std::string quote(std::string_view text) { return fmt::format("{:?}", text); }

std::string printable(std::string_view text) {
    const std::string quoted = quote(text);
    std::string plain;
    for (size_t at = 1; at + 1 < quoted.size(); ++at) {
        if (quoted[at] == '\\' && (quoted[at + 1] == '\\' || quoted[at + 1] == '"')) ++at;
        plain += quoted[at];
    }
    return plain;
}

}  // namespace openib
