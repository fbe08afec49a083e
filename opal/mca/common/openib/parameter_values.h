// The kinds of value that parameters take. Each reader throws Error saying what it expected.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string_view>

#include "opal/mca/common/openib/settings.h"

namespace openib {

// Calls `read` with the bare value unless that is empty, and puts the parameter in its errors.
void read_value(std::string_view full_name, std::string_view text,
                const std::function<void(std::string_view)>& read);

// As Open MPI reads numbers: C notation, then k, m or g (also kB, KiB and so on) for powers of
// 1024.
int64_t read_number(std::string_view text, int64_t least, int64_t most);
bool read_flag(std::string_view text);
// -1 or "auto", or else a flag as 0 or 1.
int read_flag_or_auto(std::string_view text);
// Seconds, with a fraction or a unit (s, ms) if wanted.
std::chrono::milliseconds read_seconds(std::string_view text);
// Bytes, or a verbs code from 1 to 5; 0 stays 0.
uint32_t read_mtu(std::string_view text);
DeviceType read_device_type(std::string_view text);
Backend read_backend(std::string_view text);
AtomicsMode read_atomics_mode(std::string_view text);
// A list of udcm, rdmacm and pmix, as CarrierKind bits.
unsigned read_carriers(std::string_view text);

}  // namespace openib
