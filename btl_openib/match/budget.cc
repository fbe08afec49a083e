#include "btl_openib/match/budget.h"

#include <algorithm>
#include <utility>

namespace openib::match {
namespace {

constexpr size_t kLeastShare = size_t{64} << 10;
constexpr int64_t kBusySendersCredit = int64_t{4} << 20;
constexpr int64_t kLongestRefundInterval = int64_t{1} << 20;
constexpr int64_t kMostCredit = int64_t{1} << 60;

}  // namespace

UnexpectedBudget::UnexpectedBudget(const Limits& limits)
    : share_(static_cast<int64_t>(
          std::max(limits.unexpected_bytes / 2 / limits.job_size, kLeastShare))),
      refund_interval_(std::min(share_ / 4, kLongestRefundInterval)),
      reserve_(static_cast<int64_t>(limits.unexpected_bytes / 2)),
      grantable_(reserve_ / 2) {}

bool UnexpectedBudget::deliver_credit(Endpoint& from, ByteView bytes) {
    const auto change = read_plain<int64_t>(bytes);
    if (!change || *change > kMostCredit - from.credit || *change < -kMostCredit - from.credit)
        return false;
    from.credit += *change;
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

void UnexpectedBudget::refund(Endpoint& from, int64_t extra) const {
    const int64_t owed = refund_interval_ - std::exchange(from.until_refund, refund_interval_);
    change_credit(from, owed + extra);
}

}  // namespace openib::match
