#pragma once

#include <algorithm>
#include <cstdlib>

// libFuzzer keeps the input that made a target abort.
inline void insist(bool condition) {
    if (!condition) std::abort();
}
