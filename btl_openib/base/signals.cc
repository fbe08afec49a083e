#include "btl_openib/base/signals.h"

#include <cerrno>
#include <initializer_list>

namespace openib {

MaskForNewThread::MaskForNewThread() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
        sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
}

MaskForNewThread::~MaskForNewThread() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

SwallowedSignal::SwallowedSignal(int number) {
    sigset_t before;
    sigemptyset(&signal_);
    sigaddset(&signal_, number);
    pthread_sigmask(SIG_BLOCK, &signal_, &before);
    was_blocked_ = sigismember(&before, number) != 0;
}

SwallowedSignal::~SwallowedSignal() {
    // A thread that blocks it anyway may have one of its own pending.
    if (was_blocked_) return;
    const int reason = errno;
    const timespec at_once{};
    sigtimedwait(&signal_, nullptr, &at_once);
    pthread_sigmask(SIG_UNBLOCK, &signal_, nullptr);
    errno = reason;
}

}  // namespace openib
