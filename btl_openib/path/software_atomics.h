// Atomics of an origin that cannot use the target's atomic adapter, which the target carries out
// for it. One is outstanding per peer, and the target remembers the last result, so a repeated
// request is not applied twice.
#pragma once

#include "btl_openib/path/notices.h"
#include "btl_openib/path/send_resources.h"
#include "btl_openib/path/transfer.h"

namespace openib {

class SoftwareAtomics {
public:
    SoftwareAtomics(SendResources& resources, Notices& notices)
        : resources_(resources), notices_(notices) {}

    // The origin's side.
    bool asking() const { return asked_ != nullptr; }
    void ask(Transfer& transfer);
    void repeat();
    // False if the target refused the address or the key.
    bool on_reply(const AtomicReply& reply);
    void abandon();
    std::string describe() const;

    // The target's side. Gives the operation to start on this process, if there is a new one.
    // `answered` runs under the lock when its reply has been queued.
    Transfer* on_request(const AtomicRequest& request, std::function<void()> answered);
    bool serving() const { return serving_; }
    bool has_been_used() const { return number_ != 0 || reply_.number != 0; }

private:
    struct Service : Transfer {
        SoftwareAtomics* owner = nullptr;
        std::function<void()> answered;
    };

    static void answer(Completion& service);

    SendResources& resources_;
    Notices& notices_;
    Transfer* asked_ = nullptr;
    uint32_t number_ = 0;
    bool serving_ = false;
    AtomicReply reply_{};
    std::unique_ptr<Service> service_;
};

}  // namespace openib
