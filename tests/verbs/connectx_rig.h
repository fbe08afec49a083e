#pragma once

#include <dlfcn.h>

#include <string>

#include "contrib/softhca/softhca.h"
#include "tests/verbs/rig.h"

// A function of softhca.h, in the preloaded model.
#define MODEL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_DEFAULT, #function))

namespace verbs_test {

// Starts each test on a fabric of its own, with the default device and no faults.
class Connectx : public testing::Test {
protected:
    Connectx() {
        must(MODEL(softhca_settle) != nullptr, "the model is not preloaded");
        MODEL(softhca_use_fabric)(nullptr);
        MODEL(softhca_clear_faults)();
        use_device("");
    }

    // `lines` follow the heading of a device soft0.
    static void use_device(const std::string& lines) {
        must(MODEL(softhca_load_profile)(("version = 1\n[device soft0]\n" + lines).c_str()) == 0,
             "profile");
    }
    static void settle() { MODEL(softhca_settle)(); }
    static int64_t total(const char* counter) {
        return MODEL(softhca_counter)(counter, nullptr, 0);
    }
};

}  // namespace verbs_test
