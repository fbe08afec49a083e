// The owner's side of a queue pair. Unless a member says otherwise, it runs under the context's
// mutex.
#pragma once

#include "contrib/softhca/objects.h"
#include "contrib/softhca/send_queue.h"

namespace softhca {

class QueuePair : public ibv_qp {
public:
    QueuePair(ibv_pd* domain, const ibv_qp_init_attr& init);
    ~QueuePair();
    QueuePair(const QueuePair&) = delete;
    QueuePair& operator=(const QueuePair&) = delete;
    static QueuePair& of(ibv_qp* qp) { return *static_cast<QueuePair*>(qp); }

    Context& owner() { return owner_; }
    SharedQp& shared() { return *shared_; }
    SendQueue& sends() { return sends_; }
    [[nodiscard]] const ibv_qp_cap& capacity() const { return capacity_; }
    [[nodiscard]] bool signals_all() const { return signals_all_; }
    // Needs no lock.
    [[nodiscard]] bool takes_posts() const {
        return shared_->state != IBV_QPS_ERR || owner_.profile().posts_after_error;
    }

    // As with mlx5: it reports all that the device has until options are set. The next modify()
    // puts those of them into effect that the device has, and they are reported from then on.
    [[nodiscard]] ibv_ece ece() const;
    void set_ece(const ibv_ece& wanted);

    void modify(const ibv_qp_attr& attr, int mask);
    // Sets attributes with no check, as a connection manager inside the adapter may.
    void apply(const ibv_qp_attr& attr, int mask);
    // As fail_qp() does; running the send queue then flushes it.
    void fail(std::optional<ibv_event_type> event, const std::function<void()>& report_cause = {});
    // After this nothing reaches the queue pair, and it raises no event.
    void withdraw();
    // Needs no lock. Returns 0 or an errno value.
    int post_receives(ibv_recv_wr* request, ibv_recv_wr** bad);

    Unacknowledged unacknowledged;

private:
    void check_values(const ibv_qp_attr& attr, int mask);
    void reset();
    void hang_up();
    void adjust_users(int change);

    Context& owner_;
    ibv_qp_cap capacity_;
    bool signals_all_;
    uint32_t reported_ece_ = owner_.profile().ece_options;
    std::optional<uint32_t> wanted_ece_;
    Heap::Owned<SharedQp> shared_;
    std::optional<Receives> receives_;  // empty with an SRQ
    SendQueue sends_;
    Pin pin_;
};

}  // namespace softhca
