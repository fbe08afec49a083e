#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace openib::top {

// Another process's memory. Each page is read once, so one object gives one look.
class RemoteMemory {
public:
    explicit RemoteMemory(pid_t process) : process_(process) {}

    // Of at most 8 bytes. Unset if they are not mapped.
    std::optional<uint64_t> number(uint64_t address, size_t size);
    std::optional<std::string> text(uint64_t address, size_t most);

    // The kernel would not let us in.
    bool refused() const { return refused_; }

private:
    std::optional<char> byte(uint64_t address);
    const std::vector<char>& page(uint64_t index);

    pid_t process_;
    bool refused_ = false;
    std::unordered_map<uint64_t, std::vector<char>> pages_;  // empty if unreadable
};

}  // namespace openib::top
