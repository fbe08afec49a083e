#include "contrib/bench/perftest/lockstep.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {

Lockstep::Lockstep(const std::string& socket_path) : socket_(socket(AF_UNIX, SOCK_STREAM, 0)) {
    sockaddr_un address{AF_UNIX, {}};
    socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
        fail("cannot connect to " + socket_path + ": " + std::strerror(errno));
    }
}

Lockstep::~Lockstep() { close(socket_); }

void Lockstep::await_turn() const {
    char token = 0;
    if (write(socket_, &token, 1) != 1 || TEMP_FAILURE_RETRY(read(socket_, &token, 1)) != 1) {
        fail("the benchmark has gone");
    }
}

}  // namespace openib::perftest
