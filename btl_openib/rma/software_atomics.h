// Atomics that the target process carries out, for when no adapter can. One is outstanding per
// peer, and the target remembers the last result, so a repeated request is not applied twice.
#pragma once

#include "btl_openib/channel/control.h"
#include "btl_openib/rma/transfer.h"

namespace openib {

class SoftwareAtomics {
public:
    SoftwareAtomics(Resources& resources, Control& control)
        : resources_(resources), control_(control) {}

    // The origin's side.
    bool asking() const { return asked_ != nullptr; }
    void ask(Transfer& transfer);
    void repeat();
    // False if the target refused the address or the key.
    bool on_reply(const AtomicReply& reply);
    void abandon();
    std::string describe() const;

    // The target's side. Gives the operation to start on this process, if there is a new one.
    Transfer* on_request(const AtomicRequest& request);

private:
    struct Service : Transfer {
        SoftwareAtomics* owner = nullptr;
    };

    static void answer(Completion& service);

    Resources& resources_;
    Control& control_;
    Transfer* asked_ = nullptr;
    uint32_t number_ = 0;
    bool serving_ = false;
    AtomicReply reply_{};
    std::unique_ptr<Service> service_;
};

}  // namespace openib
