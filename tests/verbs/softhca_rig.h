#pragma once

#include <string>

#include "contrib/softhca/softhca.h"
#include "tests/verbs/rig.h"

namespace verbs_test {

// Starts each test on a fabric of its own, with the default device and no faults.
class Softhca : public testing::Test {
protected:
    Softhca() {
        softhca_use_fabric(nullptr);
        softhca_load_profile(nullptr);
        softhca_set_hostile(0);
        softhca_clear_faults();
    }

    // `lines` follow the heading of a device soft0.
    static void use_device(const std::string& lines) {
        must(softhca_load_profile(("version = 1\n[device soft0]\n" + lines).c_str()) == 0,
             "profile");
    }
    static void arm(const char* schedule) { must(softhca_arm_faults(schedule) == 0, "faults"); }
    static int64_t total(const char* counter) { return softhca_counter(counter, nullptr, 0); }
};

}  // namespace verbs_test
