// Reads the values of profiles and fault schedules. A bad one throws a Failure that quotes it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace softhca {

std::string lower_case(std::string_view text);
// Cuts long text short.
std::string quote(std::string_view text);
std::vector<std::string> split(std::string_view text, std::string_view separators);

[[noreturn]] void refuse(std::string_view text, std::string_view expected);

// Decimal or 0x hexadecimal, with an optional K, M or G for powers of 1024.
uint64_t parse_number(std::string_view text, uint64_t least, uint64_t most);
double parse_rate(std::string_view text);
bool parse_flag(std::string_view text);
int parse_errno(std::string_view text);

template <class Integer>
void parse_into(Integer& target, std::string_view text) {
    target = static_cast<Integer>(parse_number(text, 0, std::numeric_limits<Integer>::max()));
}

template <class Value>
Value parse_choice(std::string_view text,
                   std::initializer_list<std::pair<std::string_view, Value>> choices) {
    const std::string word = lower_case(text);
    std::string names;
    for (const auto& [name, value] : choices) {
        if (name == word) return value;
        names.append(names.empty() ? "one of " : ", ").append(name);
    }
    refuse(text, names);
}

}  // namespace softhca
