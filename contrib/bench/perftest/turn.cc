#include "contrib/bench/perftest/turn.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <string>

namespace openib::perftest {
namespace {

constexpr int kPatienceSeconds = 60;

// On softhca's ConnectX model a thread does the adapter's work, and this waits for it.
void let_the_device_finish() {
    static const auto settle = reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "softhca_settle"));
    if (settle != nullptr) settle();
}

}  // namespace

Turn::Turn(const Partner& partner) : me_(partner.i_lead ? 0 : 1) {
    const std::string name =
        "/openib_perftest." + std::to_string(int(leaders_value(partner, getpid())));
    int file = partner.i_lead ? shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
    meet(partner);
    if (!partner.i_lead) file = shm_open(name.c_str(), O_RDWR, 0);
    meet(partner);
    if (partner.i_lead) shm_unlink(name.c_str());

    void* memory = MAP_FAILED;
    if (file >= 0 && posix_fallocate(file, 0, sizeof *seats_) == 0) {
        memory = mmap(nullptr, sizeof *seats_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    if (memory == MAP_FAILED) {
        fail("the counted test needs both ranks on one host, with a writable /dev/shm");
    }
    close(file);
    seats_ = static_cast<decltype(seats_)>(memory);
    sem_init(&(*seats_)[me_].turn, /*pshared=*/1, 0);
    meet(partner);
}

Turn::~Turn() { munmap(seats_, sizeof *seats_); }

void Turn::pass() {
    let_the_device_finish();
    sem_post(&(*seats_)[1 - me_].turn);
}

void Turn::await() {
    const timespec deadline{std::time(nullptr) + kPatienceSeconds, 0};
    while (sem_timedwait(&(*seats_)[me_].turn, &deadline) != 0) {
        if (errno != EINTR) fail("the other rank's MPI call waits for this one to enter MPI");
    }
    let_the_device_finish();
}

}  // namespace openib::perftest
