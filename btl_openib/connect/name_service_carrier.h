// Carries handshakes through the job's name service, which asks nothing of the adapter. Each
// message has a key of its own, so receiving costs a waiting lookup per possible sender. A process
// that has a better carrier therefore waits on one key only, its bell, until a peer rings it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "btl_openib/connect/handshake_sink.h"

namespace openib {

class NameServiceCarrier {
public:
    NameServiceCarrier(Directory& directory, uint64_t secret);

    int fd() const { return arrivals_->bell.fd(); }

    void listen_for_bell();
    void listen_to_everyone();
    // Makes a process of another job one of "everyone".
    void introduce(ProcessName stranger);

    void send(const Handshake& message, bool ring_first);
    void receive(HandshakeSink& sink);

private:
    struct Arrival {
        std::optional<ProcessName> from;  // unset for the bell
        Bytes value;
    };

    // Shared with the lookups, which may be answered on any thread after the carrier has gone.
    struct Arrivals {
        std::mutex mutex;
        std::deque<Arrival> queue;
        Bell bell;
    };

    struct Correspondent {
        ProcessName name;
        uint32_t sent = 0;
        uint32_t received = 0;
        bool listened_to = false;
        bool rung = false;
    };

    Correspondent& correspondent(ProcessName name);
    void listen_to(Correspondent& sender);
    void await(const std::string& key, std::optional<ProcessName> from);

    Directory& directory_;
    uint64_t secret_;
    bool awaiting_bell_ = false;
    bool listening_to_everyone_ = false;
    std::shared_ptr<Arrivals> arrivals_ = std::make_shared<Arrivals>();
    std::unordered_map<uint64_t, Correspondent> correspondents_;
};

}  // namespace openib
