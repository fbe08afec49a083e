// Reads settings as people type them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace openib {

// Without blanks, line ends, no-break spaces and byte-order marks at either end.
std::string_view trim(std::string_view text);

// Trimmed, and without a trailing `# comment` or enclosing quotes: Open MPI's parameter files
// leave both in the value.
std::string_view bare_value(std::string_view text);

std::string to_lower(std::string_view text);
bool equal_ignoring_case(std::string_view left, std::string_view right);

// The trimmed fields between separators, empty ones included.
std::vector<std::string_view> split_fields(std::string_view text, char separator);

// The entries of a bare value, between commas, semicolons or blanks. Blanks beside a ':' or a '/'
// are dropped, so "mlx5_0 : 1" is one entry. No entry is empty.
std::vector<std::string> split_list(std::string_view text);

// The whole trimmed text must be the number.
std::optional<uint64_t> parse_decimal(std::string_view text);
// As C writes it: a sign, 0x for hexadecimal, a leading 0 for octal.
std::optional<int64_t> parse_integer(std::string_view text);
// An integer, or true/false, yes/no, on/off in any letter case.
std::optional<bool> parse_boolean(std::string_view text);

// In double quotes, with control characters escaped: for a user's or a peer's text in a message.
std::string quote(std::string_view text);
// For a name, where it enters: valid UTF-8 with control characters and stray bytes spelt out, as in
// \x1b. Quotes and backslashes stay, so a second call changes nothing.
std::string printable(std::string_view text);

}  // namespace openib
