// Copies docs/parameters.md from standard input, with its tables written anew from the source.
#include <fmt/format.h>

#include <iostream>

#include "opal/mca/common/openib/parameter_table.h"

namespace openib {
namespace {

constexpr std::string_view kMarker = "<!-- `make parameters-page` writes the rest. -->";

std::string markdown_of(std::string_view text) {
    std::string escaped;
    for (const char letter : text) {
        if (letter == '*' || letter == '|') escaped += '\\';
        escaped += letter;
    }
    return escaped;
}

void print_row(const Parameter& parameter) {
    fmt::print("| `{}`", parameter.framework == "btl" ? parameter.name : parameter.full_name());
    if (!parameter.synonym.empty()) fmt::print(" or `{}`", parameter.synonym);
    if (parameter.has_effect) {
        fmt::print(" | {}", parameter.initial.empty() ? "unset" : parameter.initial);
    }
    fmt::print(" | {} |\n", markdown_of(parameter.help));
}

void print_tables() {
    std::string_view topic;
    for (const Parameter& parameter : parameter_table()) {
        if (topic != parameter.topic) {
            topic = parameter.topic;
            fmt::print("\n## {}\n\n{}\n", topic,
                       parameter.has_effect ? "| Name | Default | Meaning |\n|---|---|---|"
                                            : "| Name | Reason |\n|---|---|");
        }
        print_row(parameter);
    }
}

}  // namespace
}  // namespace openib

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        fmt::print("{}\n", line);
        if (line != openib::kMarker) continue;
        openib::print_tables();
        return 0;
    }
    fmt::print(stderr, "parameter_tables: the page lacks the line {}\n", openib::kMarker);
    return 1;
}
