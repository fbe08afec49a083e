#include "contrib/softhca/text.h"

#include <fmt/core.h>

#include <charconv>
#include <cstring>

#include "contrib/softhca/support.h"

namespace softhca {

std::string lower_case(std::string_view text) {
    std::string result(text);
    for (char& c : result) {
        if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
    }
    return result;
}

std::string quote(std::string_view text) {
    constexpr size_t kLongest = 256;
    return fmt::format("{:?}{}", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
    std::vector<std::string> words;
    for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
        const size_t end = text.find_first_of(separators, start);
        words.emplace_back(text.substr(start, end - start));
        start = text.find_first_not_of(separators, end);
    }
    return words;
}

void refuse(std::string_view text, std::string_view expected) {
    throw Failure(EINVAL, fmt::format("{} is not {}", quote(text), expected));
}

uint64_t parse_number(std::string_view text, uint64_t least, uint64_t most) {
    const std::string word = lower_case(text);
    const bool hex = word.starts_with("0x");
    uint64_t value = 0;
    const auto [rest, error] = std::from_chars(word.data() + (hex ? 2 : 0),
                                               word.data() + word.size(), value, hex ? 16 : 10);
    const std::string_view unit = rest + std::strspn(rest, " ");
    unsigned shift = 0;
    if (unit == "k" || unit == "kib") shift = 10;
    if (unit == "m" || unit == "mib") shift = 20;
    if (unit == "g" || unit == "gib") shift = 30;
    if (error != std::errc() || (shift == 0 && !unit.empty()) || value > most >> shift ||
        value << shift < least) {
        refuse(text, fmt::format("a whole number from {} to {}", least, most));
    }
    return value << shift;
}

double parse_rate(std::string_view text) {
    double value = -1;
    const char* end = text.data() + text.size();
    const char* rest = std::from_chars(text.data(), end, value).ptr;
    const std::string_view unit(rest, end);
    if (unit == "%") value /= 100;
    if ((unit.empty() || unit == "%") && value >= 0 && value <= 1) return value;
    refuse(text, "a rate from 0 to 1");
}

bool parse_flag(std::string_view text) {
    return parse_choice<bool>(text, {{"yes", true},
                                     {"no", false},
                                     {"true", true},
                                     {"false", false},
                                     {"on", true},
                                     {"off", false},
                                     {"1", true},
                                     {"0", false}});
}

int parse_errno(std::string_view text) {
    const std::string word = lower_case(text);
    for (int code = 1; code <= EHWPOISON; ++code) {
        const char* name = strerrorname_np(code);
        if (name != nullptr && (word == lower_case(name) || word == std::to_string(code))) {
            return code;
        }
    }
    refuse(text, "an errno name such as ENOMEM");
}

}  // namespace softhca
