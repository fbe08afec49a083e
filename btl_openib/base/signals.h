// Signal masks that last for a scope.
#pragma once

#include <csignal>

namespace openib {

// A thread that starts meanwhile leaves signals to the application's own, except those that its
// instructions raise. The kernel kills a process whose thread has blocked one of these, and a
// program may handle them: a collector write-protects pages, for instance, and we write to them.
class MaskForNewThread {
public:
    MaskForNewThread();
    MaskForNewThread(const MaskForNewThread&) = delete;
    MaskForNewThread& operator=(const MaskForNewThread&) = delete;
    ~MaskForNewThread();

private:
    sigset_t before_{};
};

// Meanwhile a system call of this thread that would raise the signal only fails, as with SIGPIPE,
// or SIGXFSZ beyond RLIMIT_FSIZE. The end of the scope keeps errno.
class SwallowedSignal {
public:
    explicit SwallowedSignal(int number);
    SwallowedSignal(const SwallowedSignal&) = delete;
    SwallowedSignal& operator=(const SwallowedSignal&) = delete;
    ~SwallowedSignal();

private:
    sigset_t signal_{};
    bool was_blocked_;
};

}  // namespace openib
