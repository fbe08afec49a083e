// pml/ob1 numbers the messages of each communicator and peer in 16 bits, some time before it gives
// them to a BTL. If a thread is held in between, others can lap it, and the receiver takes message
// n + 65,536 for n. So threads take turns from the number to the BTL.
#pragma once

namespace openib::patches {

struct ThreadedBtl {
    void (*begin)();  // called once
    int (*poll)();
};

// For pml/ob1, once it has been selected. Nothing changes until calls can overlap, which is at once
// or with a later session.
void order_ob1_threads(ThreadedBtl btl);
void leave_ob1_threads();

}  // namespace openib::patches
