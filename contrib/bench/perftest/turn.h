#pragma once

#include <semaphore.h>

#include <array>

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {

// Lets two ranks on one host take turns without MPI. The leader starts with the turn.
class Turn {
public:
    // What a rank has done. Only the holder of the turn looks at these.
    struct Windows {
        int started;
        int finished;
    };

    explicit Turn(const Partner& partner);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    void pass();
    void await();

    Windows& mine() { return (*seats_)[me_].windows; }
    const Windows& theirs() const { return (*seats_)[1 - me_].windows; }

private:
    struct Seat {
        sem_t turn;
        Windows windows;
    };

    int me_;
    std::array<Seat, 2>* seats_ = nullptr;  // in shared memory
};

}  // namespace openib::perftest
