// Writes receive entries straight into an mlx5 queue. A queue pair's own entries are used in turn.
// Those of a shared queue complete in any order, so each names the next. The adapter fetches
// neighbouring entries together, so the next is always the nearest free one.
#pragma once

#include <infiniband/mlx5dv.h>

#include <algorithm>
#include <vector>

#include "btl_openib/verbs/mlx5/doorbell.h"
#include "btl_openib/verbs/requests.h"

namespace openib::mlx5 {

class ReceiveRing {
public:
    explicit ReceiveRing(const mlx5dv_qp& queues)
        : entries_(static_cast<std::byte*>(queues.rq.buf)),
          record_(queues.dbrec + MLX5_RCV_DBR),
          stride_(queues.rq.stride),
          shared_(false),
          posted_(queues.rq.wqe_cnt) {}
    explicit ReceiveRing(const mlx5dv_srq& queue)
        : entries_(static_cast<std::byte*>(queue.buf)),
          record_(queue.dbrec),
          stride_(queue.stride),
          shared_(true),
          head_(queue.head),
          posted_(queue.tail + 1),
          states_(queue.tail + 1, State::kFree) {
        states_[head_] = State::kTaken;
        states_.push_back(State::kTaken);  // for the look past the last
    }

    bool shared() const { return shared_; }
    void on_reset() { head_ = tail_ = count_ = 0; }

    // False if the queue is full. The adapter sees it after announce().
    [[gnu::always_inline]] bool add(const ReceiveRequest& request) {
        uint32_t index = head_;
        std::byte* segments = nullptr;
        if (shared_) {
            uint32_t next = index + 1;
            if (states_[next] != State::kFree) [[unlikely]] {
                next = next_free(next);
                if (next == states_.size()) return false;
            }
            states_[next] = State::kTaken;
            head_ = next;
            link_at(index).next_wqe_index = htobe16(next);
            segments = entry_at(index) + sizeof(mlx5_wqe_srq_next_seg);
        } else {
            if (index - tail_ == posted_.size()) return false;
            index = head_++ & (posted_.size() - 1);
            segments = entry_at(index);
        }
        const Segment& room = request.room;
        auto* pointers = reinterpret_cast<mlx5_wqe_data_seg*>(segments);
        pointers[0] = {htobe32(room.size), htobe32(room.key),
                       htobe64(reinterpret_cast<uintptr_t>(room.address))};
        if (stride_ > (shared_ ? 2 : 1) * kSegment) [[unlikely]]
            pointers[1] = {0, htobe32(MLX5_INVALID_LKEY), 0};
        posted_[index] = request;
        ++count_;
        return true;
    }

    void announce() { publish(record_, count_); }

    // Frees the entry that a completion names, and gives the request that it held.
    [[gnu::always_inline]] const ReceiveRequest& complete(uint16_t counter) {
        if (!shared_) return posted_[tail_++ & (posted_.size() - 1)];
        states_[counter] = State::kFree;
        return posted_[counter];
    }

private:
    enum class State : uint8_t { kFree, kTaken };

    // From `start` on, and round the end. The size of `states_` if there is none.
    [[gnu::noinline]] uint32_t next_free(uint32_t start) const {
        auto found = std::find(states_.begin() + start, states_.end(), State::kFree);
        if (found == states_.end()) found = std::ranges::find(states_, State::kFree);
        return found - states_.begin();
    }

    std::byte* entry_at(uint32_t index) const { return entries_ + size_t{index} * stride_; }
    mlx5_wqe_srq_next_seg& link_at(uint32_t index) const {
        return *reinterpret_cast<mlx5_wqe_srq_next_seg*>(entry_at(index));
    }

    std::byte* entries_;
    uint32_t* record_;
    uint32_t stride_;
    bool shared_;
    uint16_t count_ = 0;
    uint32_t head_ = 0;  // the entry to fill next
    uint32_t tail_ = 0;  // in a queue pair's own queue, the one to complete next
    std::vector<ReceiveRequest> posted_;
    std::vector<State> states_;  // of a shared queue's entries; the head is taken
};

}  // namespace openib::mlx5
