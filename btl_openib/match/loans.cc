#include "btl_openib/match/loans.h"

#include <algorithm>
#include <utility>

#include "btl_openib/match/rendezvous_receiver.h"

namespace openib::match {
namespace {

constexpr int64_t kLargestLoan = int64_t{1} << 20;
constexpr int64_t kFewestMessagesInALoan = 4;

int64_t cost_of_buffering(const Message& message) {
    return UnexpectedBudget::cost_of(message.size + sizeof(RendezvousReceive) +
                                     sizeof(RendezvousReceive::Buffered));
}

// The data of any other stays with its sender until it is received.
bool takes_room(Message& message) {
    const AnnouncedMessage* announced = as_announced(message);
    return !announced || announced->may_buffer;
}

}  // namespace

void Loans::block(AnnouncedMessage& message) {
    const auto [place, is_new] = debtors_.try_emplace(message.endpoint);
    Debtor& debtor = place->second;
    message.number = ++last_number_;
    if (is_new) {
        debtor.endpoint = message.endpoint;
        debtor.first_number = debtor.served_number = message.number;
        debtor.served_at = polled_;
    }
    count(debtor, message);
    debtor.blocked.push_back(message);
    if (!debtor.linked()) enqueue(debtor);
}

AnnouncedMessage* Loans::admit() {
    if (!any_blocked()) return nullptr;
    const bool entitled = !entitled_.empty();
    Debtor& debtor = (entitled ? entitled_ : waiting_).front();
    AnnouncedMessage* message = &debtor.blocked.front();
    const int64_t cost = cost_of_buffering(*message);
    const bool beyond_budget = cost > budget_.reserve();
    if (beyond_budget && !entitled) return nullptr;

    message->unblock();
    borrow(debtor, cost, beyond_budget);
    if (!debtor.oldest_blocked())
        lend_credit(debtor, UnexpectedBudget::cost_of(message->size), beyond_budget);
    enqueue(debtor);
    return message;
}

void Loans::on_kept(Message& message) {
    message.number = ++last_number_;
    if (Debtor* debtor = debtor_of(message)) count(*debtor, message);
}

// Only receiving what is older than a blocked message leads up to that one. Other traffic could go
// on for ever.
void Loans::on_leaving(Message& message) {
    if (std::exchange(found_by_wildcard_, nullptr) == &message)
        oldest_by_wildcard_ = std::min(oldest_by_wildcard_, message.number);
    Debtor* debtor = debtor_of(message);
    if (!debtor) return;
    const AnnouncedMessage* oldest = debtor->oldest_blocked();
    if (!oldest || message.number <= oldest->number) {
        debtor->served_at = polled_;
        debtor->served_number = last_number_;
    }

    const int64_t cost = UnexpectedBudget::cost_of(message.size);
    if (AnnouncedMessage* announced = as_announced(message)) {
        if (announced->is_blocked()) announced->unblock();
        if (announced->buffered) repay(*debtor, cost_of_buffering(message));
        if (!debtor->oldest_blocked()) enqueue(*debtor);
    } else {
        const int64_t withheld = std::min(cost, debtor->lent);
        UnexpectedBudget::withhold(*debtor->endpoint, withheld);
        debtor->lent -= withheld;
        debtor->unspent = std::min(debtor->unspent, debtor->lent);
        repay(*debtor, withheld);
    }
    if (message.number < debtor->first_number || !takes_room(message)) return;
    if ((debtor->held -= cost) == 0) settle(*debtor);
}

// A process that receives from any source gets to each sender in the order of arrival, so it
// neglects none while it works through what came before.
unsigned Loans::on_polling(Time now) {
    polled_ += std::min(now - std::exchange(last_poll_, now), kLongestPoll);
    if (polled_ - reviewed_at_ < kLongestPoll) return 0;
    reviewed_at_ = polled_;
    const uint64_t oldest_received = std::exchange(oldest_by_wildcard_, UINT64_MAX);
    const int64_t sharers = std::ranges::count_if(debtors_, [](const auto& entry) {
        return entry.second.overdraft != 0 && entry.second.oldest_blocked();
    });
    unsigned allowed = 0;
    for (auto& [endpoint, debtor] : debtors_) {
        if (oldest_received <= debtor.served_number) debtor.served_at = polled_;
        if (!debtor.oldest_blocked() || polled_ - debtor.served_at < patience_with(debtor, sharers))
            continue;
        debtor.leeway = debtor.next_leeway();
        debtor.served_at = polled_;
        enqueue(debtor);
        ++allowed;
    }
    return allowed;
}

Loans::Debtor* Loans::debtor_of(const Message& message) {
    const auto found = debtors_.find(message.endpoint);
    return found == debtors_.end() ? nullptr : &found->second;
}

void Loans::count(Debtor& debtor, Message& message) {
    const int64_t cost = UnexpectedBudget::cost_of(message.size);
    if (takes_room(message)) debtor.held += cost;
    if (!as_announced(message)) debtor.unspent = std::max<int64_t>(debtor.unspent - cost, 0);
}

void Loans::enqueue(Debtor& debtor) {
    if (debtor.linked()) debtor.unlink();
    if (debtor.oldest_blocked()) (debtor.leeway > 0 ? entitled_ : waiting_).push_back(debtor);
}

// Credit spares the sender a round trip for each message. It gets about as much as it has used.
void Loans::lend_credit(Debtor& debtor, int64_t message_cost, bool beyond_budget) {
    const int64_t wanted =
        std::max(std::min(debtor.held, kLargestLoan), kFewestMessagesInALoan * message_cost);
    if (debtor.unspent > wanted / 2) return;
    const int64_t bytes =
        std::min(wanted - debtor.unspent, beyond_budget ? debtor.leeway : budget_.reserve() / 2);
    if (bytes < message_cost) return;
    borrow(debtor, bytes, beyond_budget);
    debtor.lent += bytes;
    debtor.unspent += bytes;
    UnexpectedBudget::change_credit(*debtor.endpoint, bytes);
}

void Loans::borrow(Debtor& debtor, int64_t bytes, bool beyond_budget) {
    if (!beyond_budget) return budget_.take_reserve(bytes);
    debtor.leeway -= bytes;
    change_overdraft(debtor, bytes);
}

void Loans::repay(Debtor& debtor, int64_t bytes) {
    const int64_t of_overdraft = std::min(bytes, debtor.overdraft);
    change_overdraft(debtor, -of_overdraft);
    debtor.leeway = std::min(debtor.leeway, debtor.next_leeway());
    budget_.return_reserve(bytes - of_overdraft);
}

void Loans::change_overdraft(Debtor& debtor, int64_t by) {
    debtor.overdraft += by;
    overdrawn_ += by;
}

// A sender that has fallen silent would otherwise keep its unspent loan from the others.
void Loans::settle(Debtor& debtor) {
    UnexpectedBudget::change_credit(*debtor.endpoint, -debtor.lent);
    repay(debtor, debtor.lent);
    const Endpoint* endpoint = debtor.endpoint;
    debtors_.erase(endpoint);
}

// Those that are overdrawn and want more share the rate, so the sum grows no faster with many.
Duration Loans::patience_with(const Debtor& debtor, int64_t sharers) {
    constexpr int64_t kBytesPerMicrosecond = kBytesPerMillisecond / 1000;
    return kPatience + std::chrono::microseconds(debtor.overdraft / kBytesPerMicrosecond * sharers);
}

}  // namespace openib::match
