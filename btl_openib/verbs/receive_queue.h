// Where receives are posted: a queue pair's own queue, or a shared one.
#pragma once

#include "btl_openib/verbs/driver.h"

namespace openib {

class ReceiveQueue {
public:
    static constexpr uint32_t kLargestBatch = 8;

    // Takes the result of Driver::create_srq. A driver can have one shared queue.
    ReceiveQueue(Driver& driver, SrqHandle shared);
    ReceiveQueue(Driver& driver, ibv_qp* own);
    ReceiveQueue(const ReceiveQueue&) = delete;
    ReceiveQueue& operator=(const ReceiveQueue&) = delete;
    ~ReceiveQueue();

    ibv_srq* shared_handle() const { return shared_.get(); }
    mlx5::ReceiveRing* ring() { return ring_ ? &*ring_ : nullptr; }

    struct Posted {
        uint32_t count;
        int code;  // if that is fewer than were given
    };

    // Posts from 1 to kLargestBatch requests, each of which `next()` gives.
    template <class Next>
    [[gnu::always_inline]] Posted post(uint32_t count, Next next) {
        if (ring_) {
            uint32_t added = 0;
            while (added != count && ring_->add(next())) ++added;
            ring_->announce();
            return {added, added == count ? 0 : ENOMEM};
        }
        std::array<ibv_recv_wr, kLargestBatch> requests;
        std::array<ibv_sge, kLargestBatch> segments;
        for (uint32_t at = 0; at != count; ++at) {
            const auto [id, room] = next();
            segments[at] = {reinterpret_cast<uintptr_t>(room.address), room.size, room.key};
            requests[at] = {id, requests.data() + at + 1, &segments[at], 1};
        }
        requests[count - 1].next = nullptr;
        ibv_recv_wr* refused = requests.data();
        const int code = own_ ? ibv_post_recv(own_, requests.data(), &refused)
                              : ibv_post_srq_recv(shared_.get(), requests.data(), &refused);
        return {code == 0 ? count : static_cast<uint32_t>(refused - requests.data()), code};
    }

    // Gives 0, or the provider's error code.
    [[gnu::always_inline]] int post(const ReceiveRequest& request) {
        if (!ring_) return post_by_verbs(request);
        if (!ring_->add(request)) return ENOMEM;
        ring_->announce();
        return 0;
    }

private:
    [[gnu::noinline]] int post_by_verbs(ReceiveRequest request) {
        return post(1, [&] { return request; }).code;
    }

    Driver& driver_;
    const SrqHandle shared_;
    ibv_qp* const own_ = nullptr;
    std::optional<mlx5::ReceiveRing> ring_;
    mlx5::Requests orphans_;
};

}  // namespace openib
