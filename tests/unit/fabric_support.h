#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "btl_openib/base/error.h"
#include "btl_openib/base/report_list.h"

namespace openib::fabric_test {

// The text of the Error that `action` throws.
inline std::string refusal(const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    return "accepted";
}

inline testing::AssertionResult mentions(const std::string& text, std::string_view part) {
    if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
}

// Checks a RapidCheck property with a fixed seed, unless RC_PARAMS gives another.
inline bool holds(const std::function<void()>& property) {
    setenv("RC_PARAMS", "seed=1 max_success=300", 0);
    return rc::check([&] { property(); });
}

// Inside a property: a number from `least` to `most`, whatever the test's size.
inline uint32_t pick(uint32_t least, uint32_t most) {
    return static_cast<uint32_t>(
        *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<uint64_t>(least, uint64_t{most} + 1)));
}

inline std::string pick_one(const std::vector<std::string>& choices) {
    return choices[pick(0, static_cast<uint32_t>(choices.size() - 1))];
}

}  // namespace openib::fabric_test
