#include "contrib/softhca/support.h"

#include <xxhash.h>

#include <cstdio>

namespace softhca {

uint64_t hash_of(std::string_view text) {
    return text.empty() ? 0 : XXH64(text.data(), text.size(), 0);
}

uint64_t unique_number() {
    std::random_device source("/dev/urandom");
    return std::uniform_int_distribution<uint64_t>(1)(source);
}

void warn(std::string_view message) {
    (void)std::fprintf(stderr, "softhca: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace softhca
