#pragma once

#include <string>

namespace openib::perftest {

// Lets the benchmark run the timed batches of several jobs in turn, so that a change in the
// machine's speed reaches them all.
class Lockstep {
public:
    explicit Lockstep(const std::string& socket_path);
    Lockstep(const Lockstep&) = delete;
    Lockstep& operator=(const Lockstep&) = delete;
    ~Lockstep();

    // Sleeps until this job is next.
    void await_turn() const;

private:
    int socket_;
};

}  // namespace openib::perftest
