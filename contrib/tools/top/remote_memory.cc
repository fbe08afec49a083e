#include "contrib/tools/top/remote_memory.h"

#include <sys/uio.h>

#include <cerrno>
#include <cstring>

namespace openib::top {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kMostPages = 16384;

}  // namespace

const std::vector<char>& RemoteMemory::page(uint64_t index) {
    if (pages_.size() >= kMostPages) pages_.clear();
    const auto [entry, is_new] = pages_.try_emplace(index);
    std::vector<char>& bytes = entry->second;
    if (!is_new) return bytes;
    bytes.resize(kPage);
    const iovec here{bytes.data(), kPage};
    const iovec there{reinterpret_cast<void*>(index * kPage), kPage};
    if (process_vm_readv(process_, &here, 1, &there, 1, 0) != ssize_t{kPage}) {
        refused_ = refused_ || errno == EPERM || errno == ENOSYS;
        bytes = {};
    }
    return bytes;
}

std::optional<char> RemoteMemory::byte(uint64_t address) {
    const std::vector<char>& bytes = page(address / kPage);
    return bytes.empty() ? std::nullopt : std::optional(bytes[address % kPage]);
}

// No number of ours is misaligned, so one that is comes from a stale or tagged pointer.
std::optional<uint64_t> RemoteMemory::number(uint64_t address, size_t size) {
    uint64_t value = 0;
    if (size == 0 || sizeof value % size != 0 || address % size != 0) return std::nullopt;
    const std::vector<char>& bytes = page(address / kPage);
    if (bytes.empty()) return std::nullopt;
    std::memcpy(&value, &bytes[address % kPage], size);
    return value;
}

std::optional<std::string> RemoteMemory::text(uint64_t address, size_t most) {
    std::string text;
    while (text.size() < std::min(most, kPage)) {
        const auto next = byte(address + text.size());
        if (!next) return std::nullopt;
        if (*next == '\0') break;
        text += *next;
    }
    return text;
}

}  // namespace openib::top
