// Time, chance, and the way errors leave the library.
#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <functional>
#include <new>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>

namespace softhca {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = std::chrono::nanoseconds;
using namespace std::chrono_literals;
inline constexpr Time kNever = Time::max();

class Random {
public:
    explicit Random(uint64_t seed) : engine_(seed) {}
    uint64_t below(uint64_t bound) { return engine_() % bound; }
    bool chance(double rate) { return static_cast<double>(engine_() >> 11U) * 0x1p-53 < rate; }
    Duration up_to(Duration limit) { return Duration(below(limit.count() + 1)); }

private:
    std::mt19937_64 engine_;
};

uint64_t hash_of(std::string_view text);
uint64_t unique_number();
// Starts a thread that takes none of the program's signals.
std::thread quiet_thread(std::function<void()> body);
void warn(std::string_view message);

// A verb's failure. Only one with a message is printed: an adapter refuses in silence.
class Failure : public std::runtime_error {
public:
    explicit Failure(int code, const std::string& message = {})
        : std::runtime_error(message), code_(code) {}
    [[nodiscard]] int code() const { return code_; }

private:
    int code_;
};

inline void require(bool condition, int code = EINVAL) {
    if (!condition) throw Failure(code);
}

// The three conventions in which verbs report failure.
template <class Body>
int zero_or_errno(Body body) {
    try {
        body();
        return 0;
    } catch (const Failure& failure) {
        if (*failure.what() != '\0') warn(failure.what());
        return errno = failure.code();
    } catch (const std::bad_alloc&) {
        return errno = ENOMEM;
    }
}

template <class Body>
int zero_or_minus_one(Body body) {
    return zero_or_errno(body) == 0 ? 0 : -1;
}

template <class Body>
std::invoke_result_t<Body> object_or_null(Body body) {
    std::invoke_result_t<Body> object = nullptr;
    zero_or_errno([&] { object = body(); });
    return object;
}

// Takes the next turn at something that serves one at a time, and gives the end of that turn.
inline Time book(std::atomic<Time>& busy_until, Duration cost) {
    Time free = busy_until;
    Time done;
    do {
        done = std::max(free, Clock::now()) + cost;
    } while (!busy_until.compare_exchange_weak(free, done));
    return done;
}

}  // namespace softhca
