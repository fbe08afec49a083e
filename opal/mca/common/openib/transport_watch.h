// Follows what Open MPI chooses to carry this process's messages.
//
// The engine may start before a PML has been selected, and pml/ob1 chooses a peer's BTL at the
// first message. Open MPI announces neither, so its next progress call looks, once.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "btl_openib/base/host.h"
#include "btl_openib/status/board.h"
#include "opal/mca/common/openib/transport.h"

namespace openib {

// The PML that moves the messages, under any that wraps it; empty until one has been selected.
std::string selected_pml();
// Empty unless that is pml/cm.
std::string selected_mtl();
// That of a job's rank 0.
std::optional<std::string> published_pml(uint32_t job);

// Only the running Runtime's may exist.
class TransportWatch {
public:
    explicit TransportWatch(bool mtl_uses_shared_memory);
    TransportWatch(const TransportWatch&) = delete;
    TransportWatch& operator=(const TransportWatch&) = delete;
    ~TransportWatch();

    // Open MPI is about to choose a BTL for it.
    void expect_choice(ProcessName peer);
    // Not once MPI_Finalize has begun to close the components.
    Transport look();
    // Changes with each look. For when no other thread is left in MPI.
    const Transport& last_seen() const { return transport_; }
    status::Entries status() const;

private:
    static int look_once() noexcept;
    void show();

    std::mutex mutex_;
    std::vector<ProcessName> new_peers_;
    ChosenComponents chosen_;
    Transport transport_;
    std::array<status::Text<512>, kTransportFields.size()> shown_;
};

}  // namespace openib
