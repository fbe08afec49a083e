#include "btl_openib/connect/exchange_table.h"

#include <gtest/gtest.h>

// In match_depth.cc. The case unit/linear-in-depth counts its instructions.
extern "C" void counted_job(const std::function<void()>& job);

namespace openib::exchange_test {
namespace {

Time at_second(uint32_t second) { return Time{} + std::chrono::seconds(second); }

// From this rank, which is also its link's id and the time of its arrival.
ExchangeRef request_from(uint32_t rank, uint8_t port = 0) {
    return std::make_shared<Exchange>(Exchange{.peer = {1, rank},
                                               .terms = {{.local_port = port}, rank, false},
                                               .queued_at = at_second(rank)});
}

TEST(ExchangeTable, TheOldestOnAPortThatCanTakeACommandStartsFirst) {
    ExchangeTable table;
    const std::array requests{request_from(3, 0), request_from(1, 1), request_from(2, 1)};
    for (const ExchangeRef& request : requests) table.add(request);
    EXPECT_EQ(table.startable(ExchangeTable::kRequests), std::pair(requests[1], size_t{3}));
    table.begin_command(1);
    table.begin_command(1);
    EXPECT_EQ(table.startable(ExchangeTable::kRequests), std::pair(requests[0], size_t{1}));
    table.end_command(1);

    // Once an attempt of ours has crossed it, it no longer waits behind those that need a slot.
    table.remove(requests[2]);
    requests[2]->attempt_id = 7;
    table.add(requests[2]);
    EXPECT_EQ(table.startable(ExchangeTable::kRequestsWithSlots).first, requests[2]);
    EXPECT_EQ(table.startable(ExchangeTable::kRequests).second, 2);
    EXPECT_FALSE(table.startable(ExchangeTable::kAttempts).first);
}

// The connector's calls when all ranks ask one at once. Each request is followed by a round, and is
// repeated once. Half of them expire, and the rest are served.
void ask_all_at_once(uint32_t ranks) {
    const auto anything = [](const Exchange&) { return true; };
    ExchangeTable table;
    Agenda expiries;
    for (uint32_t rank = 1; rank <= ranks; ++rank) {
        const ExchangeRef request = request_from(rank, rank % 2);
        ASSERT_FALSE(table.find_with(request->peer, anything));
        table.add(request);
        expiries.set(request, at_second(rank));
        ASSERT_EQ(table.startable(ExchangeTable::kRequests).second, rank);
    }
    for (uint32_t rank = 1; rank <= ranks; ++rank)
        expiries.set(table.find(rank, false), at_second(2 * ranks - rank));
    while (const ExchangeRef stale = expiries.take_due(at_second(2 * ranks - ranks / 2 - 1)))
        table.remove(stale);
    for (uint32_t rank = 1; rank <= ranks / 2; ++rank) {
        const ExchangeRef oldest = table.startable(ExchangeTable::kRequests).first;
        ASSERT_TRUE(oldest && oldest == table.find_with({1, rank}, anything));
        table.remove(oldest);
    }
    EXPECT_FALSE(table.any());
}

TEST(Depth, RequestsToConnect) {
    for (const uint32_t ranks : {500, 2000}) counted_job([=] { ask_all_at_once(ranks); });
}

}  // namespace
}  // namespace openib::exchange_test
