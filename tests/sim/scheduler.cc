#include "tests/sim/scheduler.h"

#include <cxxabi.h>
#include <fmt/format.h>
#include <link.h>
#include <sys/mman.h>

#include <boost/context/fiber.hpp>
#include <cstring>
#include <span>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace openib::sim {
namespace {

constexpr Time kStart{1000s};
// No test takes this long, and the engine's timers would keep a hung one going for good.
constexpr Duration kLongestRun = 2h;

// Stacks are used again, which spares their page faults.
class StackPool {
public:
    static constexpr size_t kSize = size_t{256} << 10;

    static boost::context::stack_context allocate() {
        if (spare().empty()) spare().push_back(map_stack());
        boost::context::stack_context stack;
        stack.size = kSize;
        stack.sp = spare().back();
        spare().pop_back();
        ASAN_UNPOISON_MEMORY_REGION(static_cast<char*>(stack.sp) - kSize, kSize);
        return stack;
    }

    static void deallocate(const boost::context::stack_context& stack) {
        spare().push_back(stack.sp);
    }

private:
    static std::vector<void*>& spare() {
        static std::vector<void*> tops;
        return tops;
    }

    // A guard page costs two of the 65,530 mappings that Linux allows, so a large job has few.
    static void* map_stack() {
        static unsigned guards_left = 1024;
        void* bottom = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (bottom == MAP_FAILED) fail("there is no memory for a stack");
        if (guards_left != 0 && mprotect(bottom, 1, PROT_NONE) == 0) --guards_left;
        return static_cast<char*>(bottom) + kSize;
    }
};

// What a real thread has to itself: errno, the exceptions that it is handling, and the program's
// thread_local variables.
class ThreadLocals {
public:
    ThreadLocals() : variables_(segment().live.size()) {
        std::ranges::copy(segment().initial, variables_.begin());
    }

    // Exchanges these with the real thread's.
    void swap() {
        std::swap(error_, errno);
        auto* exceptions = reinterpret_cast<std::byte*>(abi::__cxa_get_globals());
        std::ranges::swap_ranges(exceptions_, std::span(exceptions, exceptions_.size()));
        std::ranges::swap_ranges(variables_, segment().live);
    }

private:
    struct Segment {
        std::span<std::byte> live;
        std::span<const std::byte> initial;
    };

    static const Segment& segment() {
        static const Segment found = [] {
            Segment own;
            dl_iterate_phdr(read_segment, &own);
            return own;
        }();
        return found;
    }

    // The first object is the program.
    static int read_segment(dl_phdr_info* object, size_t /*size*/, void* result) {
        for (const auto& header : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
            if (header.p_type != PT_TLS) continue;
            *static_cast<Segment*>(result) = {
                {static_cast<std::byte*>(object->dlpi_tls_data), header.p_memsz},
                {reinterpret_cast<std::byte*>(object->dlpi_addr + header.p_vaddr),
                 header.p_filesz}};
        }
        return 1;
    }

    int error_ = 0;
    // The Itanium ABI's __cxa_eh_globals.
    std::array<std::byte, sizeof(void*) + sizeof(unsigned)> exceptions_{};
    std::vector<std::byte> variables_;
};

// AddressSanitizer must be told of each change of stack.
struct StackBounds {
    const void* bottom = nullptr;
    size_t size = 0;
};

#ifdef __SANITIZE_ADDRESS__
void before_switch(void** own, StackBounds to) {
    __sanitizer_start_switch_fiber(own, to.bottom, to.size);
}
void after_switch(void* own, StackBounds& from) {
    __sanitizer_finish_switch_fiber(own, &from.bottom, &from.size);
}
#else
void before_switch(void** /*own*/, StackBounds /*to*/) {}
void after_switch(void* /*own*/, StackBounds& /*from*/) {}
#endif

}  // namespace

class Thread : public boost::intrusive::list_base_hook<AutoUnlink> {
public:
    Thread(Process& process, uint64_t number);

    Process* process;
    const uint64_t number;
    std::string name;
    const char* waits_for = "its start";
    Alarm turn;
    bool is_held = false;
    bool missed_turn = false;  // while it was held
    bool can_be_stopped = true;
    bool has_ended = false;
    bool is_detached = false;
    WaitList joiners;
    boost::context::fiber fiber;  // while it runs, the way back to the scheduler
    StackBounds stack;
    ThreadLocals locals;
};

// It runs on the main thread's stack, while that thread waits.
class Scheduler {
public:
    void restart(uint64_t seed, Scheduling scheduling) {
        if (threads_.size() != 1) fail("threads of an earlier run are left");
        alarms_.clear_and_dispose([](Alarm* alarm) {
            if (alarm->is_one_off_) delete alarm;
        });
        first_process_.last_reading_ = now = kStart;
        random_state_ = seed_ = seed;
        random_state_ = random();
        scheduling_ = scheduling;
        digest = alarms_rung = threads_started_ = 0;
        main_.process = &first_process_;
    }

    // SplitMix64, which costs much less than the standard library's generators.
    uint64_t random() {
        uint64_t mixed = random_state_ += 0x9e3779b97f4a7c15;
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
        return mixed ^ mixed >> 31;
    }

    void record(uint64_t value) { digest = std::rotl((digest ^ value) * 0x9e3779b97f4a7c15, 29); }

    void set(Alarm& alarm, Time due) {
        alarm.unlink();
        if (due == kNever) return;
        alarm.due_ = std::max(due, now);
        alarm.lot_ = random();
        alarms_.insert(alarm);
    }

    void set_once(Time due, std::function<void()> action) {
        auto* alarm = new Alarm(std::move(action));
        alarm->is_one_off_ = true;
        set(*alarm, due);
    }

    Thread& start(std::function<void()> body) {
        Thread& thread = *new Thread(*running->process, ++threads_started_);
        threads_.push_back(thread);
        const boost::context::stack_context stack = StackPool::allocate();
        thread.stack = {static_cast<char*>(stack.sp) - stack.size, stack.size};
        thread.fiber = {std::allocator_arg,
                        boost::context::preallocated(stack.sp, stack.size, stack), StackPool(),
                        [this, &thread, body = std::move(body)](boost::context::fiber&& back) {
                            after_switch(nullptr, main_.stack);
                            thread.fiber = std::move(back);
                            body();
                            thread.has_ended = true;
                            before_switch(nullptr, main_.stack);
                            return std::move(thread.fiber);
                        }};
        wake(thread);
        return thread;
    }

    Duration wake_up_delay() const {
        const Duration usual = scheduling_.wake_up / 2 + up_to(scheduling_.wake_up);
        return chance(scheduling_.stall_rate) ? usual + up_to(scheduling_.longest_stall) : usual;
    }

    Duration polling_delay() const { return up_to(scheduling_.polling_loop); }

    void wake(Thread& thread) { set(thread.turn, now + wake_up_delay()); }

    // Returns when the caller's `turn` has rung.
    void suspend(const char* what, Time deadline, bool can_be_stopped = true) {
        if (in_alarm_) fail(fmt::format("an alarm waited for {}", what));
        Thread& thread = *running;
        thread.waits_for = what;
        thread.can_be_stopped = can_be_stopped;
        set(thread.turn, deadline);
        if (&thread == &main_) return ring_alarms();
        void* own = nullptr;
        before_switch(&own, main_.stack);
        thread.fiber = std::move(thread.fiber).resume();
        after_switch(own, main_.stack);
    }

    void give_turn(Thread& thread) {
        if (thread.is_held) {
            thread.missed_turn = true;
        } else if (thread.process->is_stopped_ && thread.can_be_stopped) {
            thread.process->overdue_.push_back(&thread);
        } else if (&thread == &main_) {
            main_may_run_ = true;
        } else {
            run(thread);
        }
    }

    void allow_preemption() {
        if (!in_alarm_ && preemption_bans == 0 && chance(scheduling_.preemption_rate))
            suspend("a processor", now + up_to(20us), false);
    }

    void enter(Process* process) { running->process = process ? process : &first_process_; }

    std::vector<Thread*> named(std::string_view name) {
        std::vector<Thread*> found;
        for (Thread& thread : threads_) {
            if (thread.name == name && !thread.has_ended) found.push_back(&thread);
        }
        return found;
    }

    std::string describe() const {
        constexpr size_t kMostShown = 64;
        std::string text =
            fmt::format("with seed {}, after {:.6f} s", seed_, seconds_of(now - kStart));
        size_t shown = 0;
        for (const Thread& thread : threads_) {
            if (thread.has_ended || ++shown > kMostShown) continue;
            text += fmt::format("\n  thread {} ({}) on {} {} {}", thread.number, thread.name,
                                thread.process->host, &thread == running ? "woke from" : "awaits",
                                thread.waits_for);
        }
        return text;
    }

    static Scheduler& instance() {
        static Scheduler& only = *new Scheduler;
        return only;
    }

    Time now = kStart;
    uint64_t digest = 0;
    uint64_t alarms_rung = 0;
    unsigned preemption_bans = 0;
    Thread* running = &main_;

private:
    Scheduler() {
        main_.name = "main";
        threads_.push_back(main_);
    }

    void ring_alarms() {
        const int error = errno;
        for (main_may_run_ = false; !main_may_run_;) {
            if (alarms_.empty()) fail("a hang: every thread sleeps for good");
            Alarm& alarm = *alarms_.begin();
            alarm.unlink();
            now = alarm.due_;
            if (now > kStart + kLongestRun) fail("a hang: the test does not end");
            ++alarms_rung;
            record(now.time_since_epoch().count());
            const std::unique_ptr<Alarm> one_off(alarm.is_one_off_ ? &alarm : nullptr);
            in_alarm_ = true;
            alarm.action_();
            in_alarm_ = false;
            delete std::exchange(ended_, nullptr);
        }
        errno = error;
    }

    void run(Thread& thread) {
        record(thread.number);
        in_alarm_ = false;
        running = &thread;
        thread.locals.swap();
        void* own = nullptr;
        StackBounds left;
        before_switch(&own, thread.stack);
        thread.fiber = std::move(thread.fiber).resume();
        after_switch(own, left);
        thread.locals.swap();
        running = &main_;
        if (thread.process->poller_ != &thread) thread.process->note_activity();
        if (!thread.has_ended) return;
        thread.joiners.wake_all();
        if (thread.is_detached) ended_ = &thread;
    }

    using NoSize = boost::intrusive::constant_time_size<false>;

    uint64_t seed_ = 1;
    uint64_t random_state_ = 1;
    Scheduling scheduling_;
    boost::intrusive::multiset<Alarm, NoSize> alarms_;
    Process first_process_;
    Thread main_{first_process_, 0};
    boost::intrusive::list<Thread, NoSize> threads_;
    uint64_t threads_started_ = 0;
    Thread* ended_ = nullptr;  // detached, and freed once its alarm has returned
    bool in_alarm_ = false;
    bool main_may_run_ = false;
};

namespace {

Scheduler& scheduler() { return Scheduler::instance(); }

}  // namespace

Thread::Thread(Process& process, uint64_t number)
    : process(&process), number(number), turn([this] { scheduler().give_turn(*this); }) {}

void restart(uint64_t seed, Scheduling scheduling) { scheduler().restart(seed, scheduling); }
Time now() { return scheduler().now; }
uint64_t random_number() { return scheduler().random(); }
uint64_t digest() { return scheduler().digest; }
void record(uint64_t value) { scheduler().record(value); }
uint64_t alarms_rung() { return scheduler().alarms_rung; }

void fail(std::string_view reason) {
    fmt::print(stderr, "simulator: {}, {}\n", reason, scheduler().describe());
    std::fflush(nullptr);
    std::_Exit(1);
}

void Alarm::set(Time due) { scheduler().set(*this, due); }
void at(Time due, std::function<void()> action) { scheduler().set_once(due, std::move(action)); }

bool WaitList::wait(const char* what, Time deadline) {
    Waiter waiter;
    waiter.thread = &this_thread();
    waiters_.push_back(waiter);
    scheduler().suspend(what, deadline == kNever
                                  ? kNever
                                  : std::max(deadline, now()) + scheduler().wake_up_delay());
    return !waiter.is_linked();
}

void WaitList::wait_for_lock() {
    Waiter waiter;
    waiter.thread = &this_thread();
    waiters_.push_back(waiter);
    scheduler().suspend("a mutex", kNever, false);
}

void WaitList::wake_one() {
    if (waiters_.empty()) return;
    Thread& thread = *waiters_.front().thread;
    waiters_.pop_front();
    scheduler().wake(thread);
}

void WaitList::wake_all() {
    while (!waiters_.empty()) wake_one();
}

void Process::resume() {
    is_stopped_ = false;
    for (Thread* thread : std::exchange(overdue_, {})) scheduler().wake(*thread);
}

void Process::await_activity(Time deadline) {
    constexpr Duration kOnePoll = 100ns;
    poller_ = &this_thread();
    scheduler().suspend("the adapter", saw_activity_ ? now() + kOnePoll : deadline);
    poller_ = nullptr;
    saw_activity_ = false;
}

void Process::note_activity() {
    if (std::exchange(saw_activity_, true) || !poller_) return;
    poller_->turn.set(std::min(poller_->turn.due(), now() + scheduler().polling_delay()));
}

Process& this_process() { return *this_thread().process; }
void enter(Process* process) { scheduler().enter(process); }
Thread& this_thread() { return *scheduler().running; }
Thread& start_thread(std::function<void()> body) { return scheduler().start(std::move(body)); }

void join(Thread& thread) {
    while (!thread.has_ended) thread.joiners.wait("another thread's end");
    delete &thread;
}

void detach(Thread& thread) {
    thread.is_detached = true;
    if (thread.has_ended) delete &thread;
}

void name_this_thread(std::string name) { this_thread().name = std::move(name); }
std::vector<Thread*> threads_named(std::string_view name) { return scheduler().named(name); }

void set_held(Thread& thread, bool held) {
    thread.is_held = held;
    if (!held && std::exchange(thread.missed_turn, false)) scheduler().wake(thread);
}

void sleep_until(Time time) { scheduler().suspend("a sleep's end", time); }
void allow_preemption() { scheduler().allow_preemption(); }
NoPreemption::NoPreemption() { ++scheduler().preemption_bans; }
NoPreemption::~NoPreemption() { --scheduler().preemption_bans; }

}  // namespace openib::sim
