#pragma once

#include <utility>
#include <vector>

#include "btl_openib/base/descriptor.h"

namespace openib {

// Something that the service thread may have to look after: in practice, a peer.
struct Chore {
    bool on_agenda = false;
};

// The service thread's list of work. Used under the engine's lock.
class Agenda {
public:
    // For work that the application will probably finish itself, if it stays in MPI.
    void add(Chore& chore) {
        if (chore.on_agenda) return;
        chore.on_agenda = true;
        chores_.push_back(&chore);
        if (std::exchange(dozing_, false)) bell_.ring();
    }

    void add_urgent(Chore& chore) {
        add(chore);
        wake();
    }

    void wake() {
        if (!std::exchange(rung_, true)) bell_.ring();
    }

    // The rest is the service thread's.
    const std::vector<Chore*>& chores() const { return chores_; }
    const Bell& bell() const { return bell_; }
    void set_dozing(bool dozing) { dozing_ = dozing; }

    void answer_bell() {
        rung_ = false;
        bell_.silence();
    }

    std::vector<Chore*> take() {
        for (Chore* chore : chores_) chore->on_agenda = false;
        return std::exchange(chores_, {});
    }

private:
    std::vector<Chore*> chores_;
    Bell bell_;
    bool dozing_ = true;  // it will not look again soon unless rung
    bool rung_ = false;
};

}  // namespace openib
