#include "btl_openib/connect/name_service_carrier.h"

#include <fmt/format.h>
#include <xxhash.h>

namespace openib {
namespace {

// The receiver's secret sets its keys apart from those of any other process or earlier engine.
std::string mailbox_of(uint64_t secret) {
    return fmt::format("openib.{:x}", XXH64(&secret, sizeof secret, 0));
}

std::string bell_key(uint64_t secret) { return mailbox_of(secret) + ".bell"; }

std::string message_key(uint64_t secret, ProcessName from, uint32_t number) {
    return fmt::format("{}.{:x}.{}", mailbox_of(secret), from.key(), number);
}

}  // namespace

NameServiceCarrier::NameServiceCarrier(Directory& directory, uint64_t secret)
    : directory_(directory), secret_(secret) {}

void NameServiceCarrier::listen_for_bell() {
    if (listening_to_everyone_ || std::exchange(awaiting_bell_, true)) return;
    await(bell_key(secret_), std::nullopt);
}

void NameServiceCarrier::listen_to_everyone() {
    listening_to_everyone_ = true;
    for (uint32_t rank = 0; rank < directory_.job_size(); ++rank)
        correspondent({directory_.self().job, rank});
    for (auto& [key, sender] : correspondents_) listen_to(sender);
}

void NameServiceCarrier::introduce(ProcessName stranger) {
    Correspondent& sender = correspondent(stranger);
    if (listening_to_everyone_) listen_to(sender);
}

void NameServiceCarrier::send(const Handshake& message, bool ring_first) {
    Correspondent& receiver = correspondent(message.to);
    listen_to(receiver);
    directory_.post(message_key(message.secret, message.from, receiver.sent++), bytes_of(message));
    if (ring_first && !std::exchange(receiver.rung, true)) {
        directory_.post(bell_key(message.secret), bytes_of(message.from));
    }
}

void NameServiceCarrier::receive(HandshakeSink& sink) {
    arrivals_->bell.silence();
    std::deque<Arrival> arrived;
    {
        const std::lock_guard hold(arrivals_->mutex);
        arrived.swap(arrivals_->queue);
    }
    for (const Arrival& arrival : arrived) {
        if (!arrival.from) {
            listen_to_everyone();
            continue;
        }
        Correspondent& sender = correspondent(*arrival.from);
        await(message_key(secret_, sender.name, ++sender.received), sender.name);
        const auto message = decode_handshake(arrival.value);
        if (message && message->from == sender.name)
            sink.on_message(*message, CarrierKind::kNameService);
    }
}

NameServiceCarrier::Correspondent& NameServiceCarrier::correspondent(ProcessName name) {
    return correspondents_.try_emplace(name.key(), Correspondent{name}).first->second;
}

void NameServiceCarrier::listen_to(Correspondent& sender) {
    if (std::exchange(sender.listened_to, true)) return;
    await(message_key(secret_, sender.name, sender.received), sender.name);
}

void NameServiceCarrier::await(const std::string& key, std::optional<ProcessName> from) {
    directory_.await(key, [weak = std::weak_ptr(arrivals_), from](Bytes value) {
        const auto arrivals = weak.lock();
        if (!arrivals) return;
        const std::lock_guard hold(arrivals->mutex);
        arrivals->queue.push_back({from, std::move(value)});
        arrivals->bell.ring();
    });
}

}  // namespace openib
