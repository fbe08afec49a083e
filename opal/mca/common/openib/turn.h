// Locks that know their holder, for code that calls into Open MPI and may be called back from it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <thread>

#include "btl_openib/base/turn.h"

namespace openib {

// A turn for each key. Unrelated keys sometimes share one.
class Turns {
public:
    // A call that is nested in another's turn goes on without its own if that is taken, since
    // waiting could deadlock.
    template <class Call>
    [[gnu::always_inline]] auto run(const void* object, size_t index, const Call& call) {
        Turn* turn = &slots_[(reinterpret_cast<uintptr_t>(object) / 16 + index) % kSlots].turn;
        if (!turn->try_take()) [[unlikely]]
            turn = wait_for(*turn);
        const auto result = call();
        turn->give_up();
        return result;
    }

private:
    static constexpr size_t kSlots = 256;
    struct alignas(64) Slot {
        Turn turn;
    };

    [[gnu::noinline, gnu::cold]] Turn* wait_for(Turn& turn) {
        constexpr unsigned kSpins = 400;
        for (unsigned spin = 0; turn.is_taken() || !turn.try_take(); ++spin) {
            if (spin == kSpins && holds_any()) return &spare_;
            if (spin >= kSpins) std::this_thread::yield();
        }
        return &turn;
    }

    bool holds_any() const {
        return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.turn.held_here(); });
    }

    std::array<Slot, kSlots> slots_;
    Turn spare_;  // never taken, so anyone may give it up
};

}  // namespace openib
