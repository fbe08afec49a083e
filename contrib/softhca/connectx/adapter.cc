#include "contrib/softhca/connectx/adapter.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

namespace softhca::connectx {
namespace {

// A doorbell is a plain store, which wakes nobody, so the thread looks. It never spins, as the
// program's threads do that, and it looks less often the longer nothing happens.
constexpr Duration kShortestNap = 20us;
constexpr Duration kLongestNap = 1ms;
constexpr int kIdleTimePerNap = 8;

constinit std::array<std::atomic<Session*>, size_t{1} << 16U> sessions_by_descriptor{};

}  // namespace

Session* session_of(int descriptor) {
    if (static_cast<size_t>(descriptor) >= sessions_by_descriptor.size()) return nullptr;
    Session* session = sessions_by_descriptor[descriptor];
    return session != nullptr && session->belongs_to_caller() ? session : nullptr;
}

Adapter& Adapter::get() {
    // Never destroyed: its thread runs until the process ends.
    static Adapter* adapter = [] {
        pthread_atfork(nullptr, nullptr, [] { adapter = new Adapter; });
        // Hardware would have sent what was posted last long before the process is gone.
        (void)std::atexit([] { adapter->settle(); });
        return new Adapter;
    }();
    return *adapter;
}

int Adapter::open(const Device& device) {
    const int descriptor = memfd_create("softhca-doorbells", MFD_CLOEXEC);
    if (descriptor < 0) throw Failure(errno);
    Session* session = nullptr;
    try {
        require(std::cmp_less(descriptor, sessions_by_descriptor.size()), EMFILE);
        session = new Session(device, descriptor);
    } catch (...) {
        ::close(descriptor);
        throw;
    }
    const std::lock_guard guard(mutex);
    sessions_.push_back(session);
    sessions_by_descriptor[descriptor] = session;
    if (!std::exchange(has_thread_, true)) quiet_thread([this] { run(); }).detach();
    wake_.notify_one();
    return descriptor;
}

void Adapter::close(int descriptor) {
    const std::unique_ptr<Session> session(sessions_by_descriptor[descriptor].exchange(nullptr));
    const std::lock_guard guard(mutex);
    std::erase(sessions_, session.get());
}

bool Adapter::work() {
    bool any = false;
    for (Session* session : sessions_) any |= session->fetch_receives();
    for (Session* session : sessions_) any |= session->fetch_sends();
    for (Session* session : sessions_) any |= session->report();
    return any;
}

void Adapter::settle() {
    std::unique_lock guard(mutex);
    if (sessions_.empty()) return;
    wake_.notify_one();
    round_done_.wait(guard, [this, before = rounds_] { return rounds_ != before; });
}

void Adapter::run() {
    prctl(PR_SET_NAME, "softhca-model", 0, 0, 0);
    prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0);
    std::unique_lock guard(mutex);
    for (Time last_work = Clock::now();;) {
        if (work()) last_work = Clock::now();
        ++rounds_;
        round_done_.notify_all();
        if (sessions_.empty()) {
            wake_.wait(guard);
        } else {
            wake_.wait_for(guard, std::clamp((Clock::now() - last_work) / kIdleTimePerNap,
                                             kShortestNap, kLongestNap));
        }
    }
}

}  // namespace softhca::connectx

extern "C" void softhca_settle() { softhca::connectx::Adapter::get().settle(); }
