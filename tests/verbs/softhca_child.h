#pragma once

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <utility>

#include "tests/verbs/rig.h"

namespace verbs_test {

// A forked process, and a line to it. It is killed at the latest when this goes.
class Child {
public:
    explicit Child(const std::function<void(Child&)>& body) {
        std::array<int, 2> ends{};
        must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "socketpair");
        pid_ = fork();
        must(pid_ >= 0, "fork");
        line_ = ends[pid_ == 0 ? 0 : 1];
        close(ends[pid_ == 0 ? 1 : 0]);
        if (pid_ != 0) return;
        try {
            body(*this);
        } catch (const std::exception& error) {
            std::cerr << "in the child: " << error.what() << '\n';
        }
        _exit(0);
    }
    ~Child() {
        kill();
        close(line_);
    }
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;

    void kill() {
        if (pid_ == 0) return;
        ::kill(pid_, SIGKILL);
        waitpid(std::exchange(pid_, 0), nullptr, 0);
    }
    template <class T>
    T exchange(const T& ours) {
        T theirs{};
        must(write(line_, &ours, sizeof ours) == sizeof ours &&
                 read(line_, &theirs, sizeof theirs) == sizeof theirs,
             "the other process has gone");
        return theirs;
    }
    // Connects the hosts of the two processes, and gives the other's memory.
    Remote meet(Host& host) {
        const Address peer = exchange(host.address());
        host.connect(peer);
        exchange(true);
        return peer.memory;
    }

private:
    pid_t pid_ = 0;
    int line_ = -1;
};

}  // namespace verbs_test
