#include "btl_openib/status/board.h"

#include <sys/mman.h>

#include <nlohmann/json.hpp>

#include "btl_openib/base/signals.h"

namespace openib::status {

// NOLINTBEGIN(misc-use-internal-linkage, misc-no-recursion): found by nlohmann::json; entries nest
void to_json(nlohmann::json& json, const Step& step) { json = {step.kind, step.a, step.b}; }

void to_json(nlohmann::json& json, const Entry& entry) {
    json = {{"name", entry.name},     {"kind", entry.kind},       {"steps", entry.steps},
            {"size", entry.size},     {"minus", entry.minus},     {"base", entry.base},
            {"labels", entry.labels}, {"entries", entry.entries}, {"notable", entry.is_notable}};
}
// NOLINTEND(misc-use-internal-linkage, misc-no-recursion)

Board::Board(const Entries& entries) {
    const int file = memfd_create(kBoardName, MFD_CLOEXEC);
    if (file < 0) return;
    file_.emplace(file, "memfd_create");
    // A forked child inherits the file, and is told apart by the process id.
    const std::string json =
        nlohmann::json{{"format", kBoardFormat}, {"pid", getpid()}, {"entries", entries}}.dump();
    const SwallowedSignal file_size_limit(SIGXFSZ);
    if (write(file, json.data(), json.size()) != std::ssize(json)) file_.reset();
}

}  // namespace openib::status
