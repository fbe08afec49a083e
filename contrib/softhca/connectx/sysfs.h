// The files by which libibverbs finds devices. They hide those of the machine's own adapters.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "contrib/softhca/process.h"

namespace softhca::connectx {

inline constexpr std::string_view kVerbsClass = "/sys/class/infiniband_verbs";
inline constexpr std::string_view kDeviceFolder = "/dev/infiniband/";

// Whether the path is the model's to answer for. Takes no lock.
bool is_pretend_path(const char* path);

// The rest throw ENOENT for what is not there.

// The entries of kVerbsClass.
std::vector<std::string> device_file_names();
const Device& device_of_file(std::string_view name);
// A device's folder is a link to one below that of its PCI function.
std::string follow_links(std::string_view path);
// Nothing for a folder.
std::optional<std::string> read_sysfs(std::string_view path);

}  // namespace softhca::connectx
