#include "contrib/softhca/waits.h"

#include <sys/prctl.h>

namespace softhca {
namespace {

constexpr Duration kArpInterval = 100ms;

// The usual slack of 50 us would make a short command a fifth longer.
void sleep_exactly_until(Time time) {
    const int slack = prctl(PR_GET_TIMERSLACK, 0, 0, 0, 0);
    prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0);
    std::this_thread::sleep_until(time);
    prctl(PR_SET_TIMERSLACK, slack, 0, 0, 0);
}

Port current_port(Context& context, unsigned number) {
    const std::lock_guard guard(context.mutex);
    return context.node().port(number);
}

}  // namespace

// Nobody holds the firmware while it sleeps, so a caller that is late or dead delays no other.
void await_command(Context& context) {
    count(context.device_counters(), Counter::kCommands);
    const Duration cost = context.profile().command_time;
    if (cost == 0ns) return;
    sleep_exactly_until(book(context.node().adapter->busy_until, cost));
}

void await_registration(Context& context, uint64_t pages) {
    const DeviceProfile& device = context.profile();
    const Duration cost =
        device.register_time + static_cast<int64_t>(pages) * device.register_page_time;
    if (cost != 0ns) sleep_exactly_until(Clock::now() + cost);
    await_fault(context, FaultKind::kSlowRegister);
}

void await_neighbour(Context& context, const ibv_ah_attr& address) {
    if (context.profile().transport != Transport::kRoce || !context.has_port(address.port_num)) {
        return;
    }
    Port port = current_port(context, address.port_num);
    if (port.arp_timeout == 0ns || !port.accepts_address(address)) return;
    // A link-local address of RoCE v1 spells out its MAC address.
    if (port.gid(address.grh.sgid_index)->type == IBV_GID_TYPE_ROCE_V1 &&
        is_link_local(address.grh.dgid)) {
        return;
    }
    const Time deadline = Clock::now() + port.arp_timeout;
    while (!context.fabric().anyone_answers(port, address)) {
        require(Clock::now() < deadline, ETIMEDOUT);
        std::this_thread::sleep_until(std::min(deadline, Clock::now() + kArpInterval));
        port = current_port(context, address.port_num);
    }
}

void await_fault(Context& context, FaultKind kind) {
    if (const auto fault = context.strike(kind, kind, 0, Operation::kAny)) {
        std::this_thread::sleep_for(fault->duration);
    }
}

}  // namespace softhca
