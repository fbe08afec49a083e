#include "contrib/softhca/faults.h"

#include <fmt/core.h>

#include "contrib/softhca/text.h"

namespace softhca {
namespace {

using enum FaultKind;

FaultKind parse_kind(std::string_view text) {
    return parse_choice<FaultKind>(text, {{"drop", kDrop},
                                          {"lost_ack", kLostAck},
                                          {"half_write", kHalfWrite},
                                          {"delayed_write", kDelayedWrite},
                                          {"qp_error", kQpError},
                                          {"port_down", kPortDown},
                                          {"port_silent", kPortSilent},
                                          {"device_fatal", kDeviceFatal},
                                          {"random", kRandom},
                                          {"datagram_loss", kDatagramLoss},
                                          {"datagram_repeat", kDatagramRepeat},
                                          {"datagram_reorder", kDatagramReorder},
                                          {"fail_post", kFailPost},
                                          {"fail_register", kFailRegister},
                                          {"fail_create_qp", kFailCreateQp},
                                          {"fail_create_cq", kFailCreateCq},
                                          {"fail_create_srq", kFailCreateSrq},
                                          {"fail_create_ah", kFailCreateAh},
                                          {"fail_modify_qp", kFailModifyQp},
                                          {"slow_create_ah", kSlowCreateAh},
                                          {"slow_register", kSlowRegister},
                                          {"slow_destroy_qp", kSlowDestroyQp}});
}

Operation parse_operation(std::string_view text) {
    return parse_choice<Operation>(text, {{"send", Operation::kSend},
                                          {"write", Operation::kWrite},
                                          {"read", Operation::kRead},
                                          {"atomic", Operation::kAtomic},
                                          {"datagram", Operation::kDatagram}});
}

// KIND [KEY VALUE]... Gives nothing if the fault is for another rank.
std::optional<Fault> parse_fault(const std::vector<std::string>& words, uint64_t rank) {
    Fault fault;
    fault.kind = parse_kind(words[0]);
    std::optional<uint64_t> count;
    bool has_rate = false;
    bool ours = true;
    for (size_t i = 1; i < words.size(); i += 2) {
        if (i + 1 == words.size()) refuse(words[i], "KEY=VALUE; a \";\" goes between faults");
        const std::string key = lower_case(words[i]);
        const std::string& value = words[i + 1];
        if (key == "after") {
            parse_into(fault.after, value);
        } else if (key == "count") {
            count = lower_case(value) == "always" ? UINT64_MAX : parse_number(value, 0, UINT64_MAX);
        } else if (key == "rate") {
            fault.rate = parse_rate(value);
            has_rate = true;
        } else if (key == "errno") {
            fault.error = parse_errno(value);
        } else if (key == "ms") {
            fault.duration = std::chrono::milliseconds(parse_number(value, 0, UINT32_MAX));
        } else if (key == "op") {
            fault.operation = parse_operation(value);
        } else if (key == "device") {
            fault.device = value;
        } else if (key == "port") {
            parse_into(fault.port, value);
        } else if (key == "rank") {
            ours = parse_number(value, 0, UINT32_MAX) == rank;
        } else {
            refuse(words[i], "one of after, count, rate, errno, ms, op, device, port, rank");
        }
    }
    fault.count = count.value_or(has_rate ? UINT64_MAX : 1);
    return ours ? std::optional(fault) : std::nullopt;
}

bool can_strike(FaultKind kind, Operation operation) {
    if (kind == kDelayedWrite) return operation == Operation::kWrite;
    return kind != kHalfWrite || operation == Operation::kWrite || operation == Operation::kSend;
}

bool applies(const Fault& fault, const Occasion& occasion) {
    return fault.count != 0 && can_strike(fault.kind, occasion.operation) &&
           (fault.context == nullptr || fault.context == occasion.context) &&
           (fault.device.empty() || fault.device == occasion.device) &&
           (fault.port == 0 || fault.port == occasion.port) &&
           (fault.operation == Operation::kAny || fault.operation == occasion.operation);
}

}  // namespace

void Faults::arm(std::string_view schedule, const ibv_context* context, uint64_t rank) {
    std::vector<Fault> faults;
    std::optional<uint64_t> seed;
    for (const std::string& entry : split(schedule, ";\n")) {
        const std::vector<std::string> words = split(entry, " \t\r,=");
        if (words.empty()) continue;
        try {
            if (words.size() == 2 && lower_case(words[0]) == "seed") {
                seed = parse_number(words[1], 0, UINT64_MAX);
            } else if (std::optional<Fault> fault = parse_fault(words, rank)) {
                fault->context = context;
                faults.push_back(*fault);
            }
        } catch (const Failure& failure) {
            throw Failure(EINVAL, fmt::format("fault {}: {}", quote(entry), failure.what()));
        }
    }
    const std::lock_guard guard(mutex_);
    if (seed || armed_.empty()) random_ = Random(seed.value_or(1) + (rank << 40U));
    armed_.insert(armed_.end(), faults.begin(), faults.end());
    any_ = !armed_.empty();
}

void Faults::clear() {
    const std::lock_guard guard(mutex_);
    armed_.clear();
    any_ = false;
}

void Faults::forget(const ibv_context* context) {
    const std::lock_guard guard(mutex_);
    std::erase_if(armed_, [&](const Fault& fault) { return fault.context == context; });
}

std::optional<Fault> Faults::strike(FaultKind first, FaultKind last, const Occasion& occasion) {
    const std::lock_guard guard(mutex_);
    std::optional<Fault> struck;
    for (Fault& fault : armed_) {
        if (fault.kind < first || fault.kind > last || !applies(fault, occasion)) continue;
        if (fault.after != 0) {
            --fault.after;
        } else if (!struck && random_.chance(fault.rate)) {
            --fault.count;
            struck = fault;
        }
    }
    while (struck && struck->kind == kRandom) {
        // Any of the kinds that a job can survive on one adapter.
        const auto kind = static_cast<FaultKind>(random_.below(static_cast<int>(kDeviceFatal)));
        if (can_strike(kind, occasion.operation)) struck->kind = kind;
    }
    return struck;
}

}  // namespace softhca
