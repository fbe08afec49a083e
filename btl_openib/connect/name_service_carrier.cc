#include "btl_openib/connect/name_service_carrier.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <utility>
#include "btl_openib/base/bytes.h"
#include "btl_openib/base/data_lock.h"

namespace openib {
namespace {

constexpr Duration kFirstPauseAfterFailure = std::chrono::milliseconds(20);
constexpr Duration kLongestPauseAfterFailure = std::chrono::seconds(2);

// The receiver's secret sets its key apart from that of any other process or earlier engine.
std::string mailbox_of(uint64_t secret) {
    return fmt::format("{:x}", XXH64(&secret, sizeof secret, 0));
}

}  // namespace

NameServiceCarrier::NameServiceCarrier(Directory& directory, ControlPlane& control, uint64_t secret,
                                       std::function<void(const Handshake&)> on_message)
    : directory_(directory),
      control_(control),
      secret_(secret),
      on_message_(std::move(on_message)) {
    gate_->carrier = this;
    control.on_each_round([this](Time now) { return tick(now); });
}

void NameServiceCarrier::listen() {
    if (!std::exchange(listening_, true)) await();
}

void NameServiceCarrier::send(const Handshake& message) {
    DataLock::forbid("posting to the name service");
    listen();
    directory_.post(message.to, mailbox_of(message.secret), bytes_of(message));
}

void NameServiceCarrier::close() {
    await_at_ = kNever;
    const std::lock_guard hold(gate_->mutex);
    gate_->carrier = nullptr;
}

void NameServiceCarrier::await() {
    DataLock::forbid("a look-up in the name service");
    directory_.await(mailbox_of(secret_), [gate = gate_](std::vector<Bytes> values) {
        const std::lock_guard hold(gate->mutex);
        NameServiceCarrier* carrier = gate->carrier;
        if (!carrier) return;
        carrier->control_.post(
            [carrier, values = std::move(values)] { carrier->on_values(values); });
    });
}

void NameServiceCarrier::on_values(const std::vector<Bytes>& values) {
    if (values.empty()) {
        await_at_ =
            Clock::now() + doubled(kFirstPauseAfterFailure, failures_++, kLongestPauseAfterFailure);
        return;
    }
    failures_ = 0;
    await();
    for (const Bytes& value : values) {
        if (const auto message = decode_handshake(value)) on_message_(*message);
    }
}

Time NameServiceCarrier::tick(Time now) {
    if (now >= await_at_) {
        await_at_ = kNever;
        await();
    }
    return await_at_;
}

}  // namespace openib
