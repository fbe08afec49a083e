// Carries handshakes through the job's name service, which asks nothing of the adapter. All who
// call a process post under that process's one key, so it has one look-up waiting, whatever the
// size of the job. Only the control thread uses it.
#pragma once

#include <memory>

#include "btl_openib/base/control_plane.h"
#include "btl_openib/connect/handshake.h"

namespace openib {

class NameServiceCarrier {
public:
    NameServiceCarrier(Directory& directory, ControlPlane& control, uint64_t secret,
                       std::function<void(const Handshake&)> on_message);
    NameServiceCarrier(const NameServiceCarrier&) = delete;
    NameServiceCarrier& operator=(const NameServiceCarrier&) = delete;
    ~NameServiceCarrier() { close(); }

    void listen();
    void send(const Handshake& message);
    // Answers that come later are dropped.
    void close();

private:
    // Shared with the look-up, which may be answered on any thread after the carrier has gone.
    struct Gate {
        std::mutex mutex;
        NameServiceCarrier* carrier;
    };

    void await();
    void on_values(const std::vector<Bytes>& values);
    Time tick(Time now);

    Directory& directory_;
    ControlPlane& control_;
    const uint64_t secret_;
    const std::function<void(const Handshake&)> on_message_;
    const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
    bool listening_ = false;
    unsigned failures_ = 0;  // of look-ups, in a row
    Time await_at_ = kNever;
};

}  // namespace openib
