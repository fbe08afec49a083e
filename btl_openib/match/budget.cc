#include "btl_openib/match/budget.h"

#include <algorithm>
#include <utility>

namespace openib::match {
namespace {

constexpr size_t kLeastShare = size_t{64} << 10;
constexpr int64_t kBusySendersCredit = int64_t{4} << 20;
constexpr int64_t kLongestRefundInterval = int64_t{1} << 20;
constexpr uint64_t kMostCredit = uint64_t{1} << 60;

}  // namespace

UnexpectedBudget::UnexpectedBudget(const Limits& limits)
    : share_(static_cast<int64_t>(
          std::max(limits.unexpected_bytes / 2 / limits.job_size, kLeastShare))),
      refund_interval_(std::min(share_ / 4, kLongestRefundInterval)),
      reserve_(static_cast<int64_t>(limits.unexpected_bytes / 2)),
      grantable_(reserve_ / 2) {}

bool UnexpectedBudget::deliver_credit(Endpoint& from, ByteView bytes) {
    const auto credit = read_plain<uint64_t>(bytes);
    if (!credit || *credit > kMostCredit - from.credit) return false;
    from.credit += static_cast<int64_t>(*credit);
    return true;
}

// It refunds early too: a sender with a smaller budget than ours never reaches our interval.
void UnexpectedBudget::grant(Endpoint& from) {
    const int64_t extra = std::clamp<int64_t>(kBusySendersCredit - share_ - from.granted, 0,
                                              std::min(grantable_, reserve_));
    grantable_ -= extra;
    reserve_ -= extra;
    from.granted += extra;
    refund(from, extra);
}

void UnexpectedBudget::take_back_grant(Endpoint& from) {
    grantable_ += from.granted;
    reserve_ += std::exchange(from.granted, 0);
}

bool UnexpectedBudget::take_reserve(int64_t bytes) {
    if (bytes > reserve_) return false;
    reserve_ -= bytes;
    return true;
}

void UnexpectedBudget::refund(Endpoint& from, int64_t extra) const {
    const int64_t owed = refund_interval_ - std::exchange(from.until_refund, refund_interval_);
    if (owed + extra != 0) from.send_control(Opcode::kCredit, static_cast<uint64_t>(owed + extra));
}

}  // namespace openib::match
