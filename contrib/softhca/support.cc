#include "contrib/softhca/support.h"

#include <xxhash.h>

#include <csignal>
#include <cstdio>
#include <string>

namespace softhca {

uint64_t hash_of(std::string_view text) {
    return text.empty() ? 0 : XXH64(text.data(), text.size(), 0);
}

uint64_t unique_number() {
    std::random_device source("/dev/urandom");
    return std::uniform_int_distribution<uint64_t>(1)(source);
}

std::thread quiet_thread(std::function<void()> body) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread thread(std::move(body));
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return thread;
}

void warn(std::string_view message) {
    (void)std::fputs(("softhca: " + std::string(message) + "\n").c_str(), stderr);
}

}  // namespace softhca
