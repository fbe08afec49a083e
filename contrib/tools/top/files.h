#pragma once

#include <algorithm>
#include <filesystem>
#include <vector>

namespace openib::top {

// Sorted. In /proc and /sys a folder may be closed to us or vanish at any time, which is no error.
inline std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder) {
    std::vector<std::filesystem::path> paths;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
        paths.push_back(entry->path());
    }
    std::ranges::sort(paths);
    return paths;
}

}  // namespace openib::top
