#include "opal/mca/common/openib/misspellings.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>

#include "btl_openib/base/text.h"

namespace openib {
namespace {

constexpr size_t kMostSlips = 2;

size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        size_t diagonal = row[0]++;
        for (size_t at = 1; at < row.size(); ++at) {
            const size_t replaced = diagonal + (letter != to[at - 1]);
            diagonal = row[at];
            row[at] = std::min({replaced, row[at] + 1, row[at - 1] + 1});
        }
    }
    return row.back();
}

std::string name_in(std::string_view assignment) {
    return std::string(trim(assignment.substr(0, assignment.find('='))));
}

}  // namespace

std::vector<std::string> names_set_by_user(std::string_view files) {
    constexpr std::string_view kPrefix = "OMPI_MCA_";
    std::vector<std::string> names;
    for (char** entry = environ; entry && *entry; ++entry) {
        const std::string_view variable = *entry;
        if (variable.starts_with(kPrefix))
            names.push_back(name_in(variable.substr(kPrefix.size())));
    }
    for (const std::string_view list : split_fields(files, ',')) {
        for (const std::string_view path : split_fields(list, ':')) {
            std::ifstream file{std::string(path)};
            for (std::string line; std::getline(file, line);)
                if (!trim(line).starts_with('#')) names.push_back(name_in(line));
        }
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
}

std::vector<std::string> find_misspellings(const std::vector<std::string>& names,
                                           const std::vector<std::string>& known) {
    std::vector<std::string> notices;
    for (const std::string& name : names) {
        const std::string lower = to_lower(name);
        const bool is_ours = lower.starts_with("btl_open") || lower.starts_with("mtl_open") ||
                             lower.starts_with("osc_open");
        if (!is_ours || std::ranges::count(known, name) != 0) continue;
        const std::string* nearest = nullptr;
        size_t fewest = kMostSlips + 1;
        for (const std::string& candidate : known) {
            // Open MPI's own btl_openib_eager_limit is unknown while the BTL is not loaded.
            if (candidate[0] != lower[0] || name.size() > candidate.size() + kMostSlips) continue;
            const size_t slips = edit_distance(lower, candidate);
            if (slips >= fewest) continue;
            fewest = slips;
            nearest = &candidate;
        }
        if (nearest) {
            notices.push_back(fmt::format("{} is not a parameter, and is ignored. Did you mean {}?",
                                          quote(name), *nearest));
        }
    }
    return notices;
}

}  // namespace openib
