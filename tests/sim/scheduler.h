// Simulated time, and the threads that run in it. Each thread is a fiber of the one real thread,
// and runs until it waits. Time then jumps to the next alarm. The seed settles every choice.
#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "btl_openib/base/clock.h"

namespace openib::sim {

using namespace std::chrono_literals;
using AutoUnlink = boost::intrusive::link_mode<boost::intrusive::auto_unlink>;

// How late threads run.
struct Scheduling {
    Duration wake_up = 5us;  // a woken thread runs after a half to one and a half times this
    double stall_rate = 0;   // the share of wake-ups that are up to `longest_stall` later still
    Duration longest_stall = 0s;
    double preemption_rate = 0;     // at each mutex, eventfd, post and poll
    Duration polling_loop = 500ns;  // a thread that polls sees a change within this time
};

// Starts time and chance afresh. Only the main thread may exist.
void restart(uint64_t seed, Scheduling scheduling = {});

Time now();
uint64_t random_number();
inline uint64_t below(uint64_t limit) { return random_number() % limit; }
inline bool one_in(uint64_t chances) { return below(chances) == 0; }
inline bool chance(double rate) {
    return rate != 0 && static_cast<double>(random_number() >> 11) * 0x1p-53 < rate;
}
inline Duration up_to(Duration limit) { return Duration(below(limit.count() + 1)); }

// A hash of every alarm's time, every turn of a thread, and all that record() was given.
uint64_t digest();
void record(uint64_t value);
uint64_t alarms_rung();

// Prints the reason, the seed and what each thread waits for, and ends the program.
[[noreturn]] void fail(std::string_view reason);

// Runs an action between the threads' turns. The action must not wait.
class Alarm : public boost::intrusive::set_base_hook<AutoUnlink> {
public:
    explicit Alarm(std::function<void()> action) : action_(std::move(action)) {}
    Alarm(const Alarm&) = delete;
    Alarm& operator=(const Alarm&) = delete;

    // Replaces its time. kNever leaves it with none.
    void set(Time due);
    Time due() const { return is_linked() ? due_ : kNever; }
    bool operator<(const Alarm& other) const {
        return due_ != other.due_ ? due_ < other.due_ : lot_ < other.lot_;
    }

private:
    friend class Scheduler;

    Time due_{};
    uint64_t lot_ = 0;  // orders alarms of the same time
    bool is_one_off_ = false;
    std::function<void()> action_;
};

void at(Time due, std::function<void()> action);

class Thread;

class WaitList {
public:
    // False if the deadline came first. `what` names the wait in the report of a hang.
    bool wait(const char* what, Time deadline = kNever);
    // For a mutex. Its holder may be of another process, so stopping this one must not delay it.
    void wait_for_lock();
    void wake_one();
    void wake_all();
    bool empty() const { return waiters_.empty(); }

private:
    struct Waiter : boost::intrusive::list_base_hook<AutoUnlink> {
        Thread* thread = nullptr;
    };

    boost::intrusive::list<Waiter, boost::intrusive::constant_time_size<false>> waiters_;
};

// A new thread, and a newly opened device, belong to the process of the thread that asks.
class Process {
public:
    explicit Process(std::string host = "sim") : host(std::move(host)) {}

    // As by SIGSTOP and SIGCONT. Its adapters work on.
    void stop() { is_stopped_ = true; }
    void resume();
    bool is_stopped() const { return is_stopped_; }

    // Never the same twice.
    Time read_clock() { return last_reading_ = std::max(now(), last_reading_ + 1ns); }

    // Stands for a loop that polls in vain: sleeps until an adapter has written to the process's
    // memory or another of its threads has run, or until the deadline.
    void await_activity(Time deadline);
    void note_activity();

    const std::string host;
    unsigned connected_queue_pairs = 0;  // RC, in any state
    unsigned most_connected_queue_pairs = 0;

private:
    friend class Scheduler;

    bool is_stopped_ = false;
    bool saw_activity_ = false;
    Time last_reading_{};
    Thread* poller_ = nullptr;
    std::vector<Thread*> overdue_;  // their turn came while it was stopped
};

Process& this_process();
// Moves the calling thread to the process. Null is the one that the program starts in.
void enter(Process* process);

Thread& this_thread();
Thread& start_thread(std::function<void()> body);
void join(Thread& thread);
void detach(Thread& thread);
void name_this_thread(std::string name);
// Oldest first.
std::vector<Thread*> threads_named(std::string_view name);
// A held thread is not run, as on a busy host.
void set_held(Thread& thread, bool held);

void sleep_until(Time time);
inline void sleep_for(Duration time) { sleep_until(now() + time); }
// Now and then lets other threads run for some microseconds.
void allow_preemption();

// For the simulator's own use of code that takes a mutex.
class NoPreemption {
public:
    NoPreemption();
    ~NoPreemption();
};

}  // namespace openib::sim
