// The data plane's side of a handshake: it lets requests in, and makes links of the queue pairs
// that the connector has connected. Each call takes the data lock.
#pragma once

#include "btl_openib/connect/link_owner.h"

namespace openib {

struct Worker;

class Admission : public LinkOwner {
public:
    explicit Admission(Worker& worker) : worker_(worker) {}

    Verdict admit(const Handshake& request, const Path& path, LinkSlot* slot) override;
    bool adopt(const Handshake& heard, const LinkTerms& terms, uint64_t attempt_id,
               const std::shared_ptr<QueuePair>& queue_pair) override;
    void on_attempt_news(ProcessName name, uint64_t id, AttemptNews news) override;
    void on_request_repeated(ProcessName name) override;
    void on_failure(ProcessName name, uint64_t id, const Failure& failure) override;
    bool has_link(ProcessName name, uint64_t id) override;
    void on_goodbye(ProcessName name, uint64_t secret, uint32_t received) override;
    void on_limit() override;
    void on_forbidden(ProcessName name) override;
    void on_present(ProcessName name, bool is_echo) override;
    void on_liveness(const Handshake& message, const Path& path) override;
    void send_datagram(const Path& path, ByteView bytes) override;

private:
    Worker& worker_;
};

}  // namespace openib
