// The C library's calls for time, chance, threads and the host, as the simulator answers them.
// A definition here replaces the library's for the whole program, libstdc++ included. Calls that
// must also reach the real function are redirected by the linker's --wrap instead.
#include <fcntl.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdarg>
#include <cstring>
#include <map>

#include "tests/sim/files.h"

namespace openib::sim {
namespace {

constexpr long kHostMemory = 256L << 30;

Duration duration_of(const timespec& time) { return time.tv_sec * 1s + time.tv_nsec * 1ns; }

// The threads that wait for each mutex and condition variable.
std::map<const void*, WaitList>& waiters() {
    static auto& lists = *new std::map<const void*, WaitList>;
    return lists;
}

void wake_waiters(const void* object, void (WaitList::*wake)()) {
    if (const auto found = waiters().find(object); found != waiters().end())
        (found->second.*wake)();
}

void forget_if_unused(const void* object) {
    const auto found = waiters().find(object);
    if (found != waiters().end() && found->second.empty()) waiters().erase(found);
}

// glibc's own lock word is 0 if it is free, 1 if it is held, and 2 if threads may be waiting.
void lock_mutex(pthread_mutex_t* mutex) {
    int& word = mutex->__data.__lock;
    if (mutex->__data.__kind == PTHREAD_MUTEX_RECURSIVE)
        fail("recursive mutexes are not simulated");
    while (word != 0) {
        word = 2;
        waiters()[mutex].wait_for_lock();
        forget_if_unused(mutex);
    }
    word = 1;
}

void unlock_mutex(pthread_mutex_t* mutex) {
    if (std::exchange(mutex->__data.__lock, 0) == 2) wake_waiters(mutex, &WaitList::wake_all);
}

int await_condition(pthread_cond_t* condition, pthread_mutex_t* mutex, Time deadline) {
    unlock_mutex(mutex);
    const bool was_woken = waiters()[condition].wait("a condition variable", deadline);
    forget_if_unused(condition);
    lock_mutex(mutex);
    return was_woken ? 0 : ETIMEDOUT;
}

template <class Kind>
Kind& file_of(int fd) {
    auto* file = dynamic_cast<Kind*>(File::find(fd));
    if (!file) fail("a real descriptor, or one of another kind, was given to a simulated call");
    return *file;
}

Thread& thread_of(pthread_t handle) { return *reinterpret_cast<Thread*>(handle); }

}  // namespace

extern "C" {

int clock_gettime(clockid_t clock, timespec* time) noexcept {
    if (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE)
        return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
    const Duration reading = this_process().read_clock().time_since_epoch();
    *time = {reading / 1s, reading % 1s / 1ns};
    return 0;
}

int nanosleep(const timespec* time, timespec* /*left*/) {
    sleep_for(duration_of(*time));
    return 0;
}

int sched_yield() noexcept {
    sleep_for(1us + up_to(20us));
    return 0;
}

int getentropy(void* bytes, size_t size) {
    std::generate_n(static_cast<uint8_t*>(bytes), size, random_number);
    return 0;
}

int gethostname(char* name, size_t room) noexcept {
    std::snprintf(name, room, "%s", this_process().host.c_str());
    return 0;
}

// softhca derives its addresses from this.
int uname(utsname* system) noexcept {
    *system = {};
    return gethostname(system->nodename, sizeof system->nodename);
}

int getifaddrs(ifaddrs** first) noexcept {
    *first = nullptr;
    return 0;
}

int pthread_create(pthread_t* handle, const pthread_attr_t* /*attributes*/, void* (*body)(void*),
                   void* argument) noexcept {
    *handle = reinterpret_cast<pthread_t>(&start_thread([=] { body(argument); }));
    return 0;
}

int pthread_join(pthread_t handle, void** /*result*/) {
    join(thread_of(handle));
    return 0;
}

int pthread_detach(pthread_t handle) noexcept {
    detach(thread_of(handle));
    return 0;
}

int pthread_setname_np(pthread_t /*self*/, const char* name) noexcept {
    name_this_thread(name);
    return 0;
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
    allow_preemption();
    lock_mutex(mutex);
    return 0;
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) noexcept {
    if (mutex->__data.__lock != 0) return EBUSY;
    lock_mutex(mutex);
    return 0;
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
    unlock_mutex(mutex);
    return 0;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
    return await_condition(condition, mutex, kNever);
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t /*clock*/,
                           const timespec* deadline) {
    return await_condition(condition, mutex, Time(duration_of(*deadline)));
}

int pthread_cond_signal(pthread_cond_t* condition) noexcept {
    wake_waiters(condition, &WaitList::wake_one);
    return 0;
}

int pthread_cond_broadcast(pthread_cond_t* condition) noexcept {
    wake_waiters(condition, &WaitList::wake_all);
    return 0;
}

int eventfd(unsigned count, int flags) noexcept {
    if (count != 0 || !(flags & EFD_NONBLOCK)) fail("this use of eventfd is not simulated");
    return (new EventCounter)->fd();
}

int eventfd_write(int fd, eventfd_t amount) {
    file_of<EventCounter>(fd).add(amount);
    allow_preemption();
    return 0;
}

int eventfd_read(int fd, eventfd_t* count) {
    *count = file_of<EventCounter>(fd).take();
    if (*count == 0) errno = EAGAIN;
    return *count == 0 ? -1 : 0;
}

int epoll_create1(int /*flags*/) noexcept { return (new Epoll)->fd(); }

int epoll_ctl(int epoll, int operation, int fd, epoll_event* interest) noexcept {
    if (operation != EPOLL_CTL_ADD) fail("this use of epoll is not simulated");
    file_of<Epoll>(epoll).add(file_of<File>(fd), *interest);
    return 0;
}

int epoll_wait(int epoll, epoll_event* events, int room, int milliseconds) {
    return file_of<Epoll>(epoll).wait(events, room,
                                      milliseconds < 0 ? kNever : now() + milliseconds * 1ms);
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
int __real_close(int fd);
int __real_fcntl(int fd, int command, ...);
long __real_sysconf(int name);
int __real_madvise(void* address, size_t size, int advice);

int __wrap_close(int fd) {
    const std::unique_ptr<File> file(File::find(fd));
    return file ? 0 : __real_close(fd);
}

// A simulated file never blocks anyway.
int __wrap_fcntl(int fd, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    return File::find(fd) ? 0 : __real_fcntl(fd, command, argument);
}

long __wrap_sysconf(int name) {
    return name == _SC_PHYS_PAGES ? kHostMemory / getpagesize() : __real_sysconf(name);
}

// Most of the engines' buffers are never touched, and so cost nothing in small pages.
int __wrap_madvise(void* address, size_t size, int advice) {
    return advice == MADV_HUGEPAGE ? 0 : __real_madvise(address, size, advice);
}

pthread_t __wrap_pthread_self() { return reinterpret_cast<pthread_t>(&this_thread()); }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // extern "C"

}  // namespace openib::sim
