#include "btl_openib/path/software_atomics.h"

#include <fmt/format.h>

namespace openib {

void SoftwareAtomics::ask(Transfer& transfer) {
    asked_ = &transfer;
    ++number_;
    ++resources_.counters.software_atomics;
    repeat();
}

void SoftwareAtomics::repeat() {
    if (!asked_) return;
    const AtomicOp op =
        asked_->op == Transfer::Op::kFetchAdd ? AtomicOp::kFetchAdd : AtomicOp::kCompareSwap;
    notices_.queue(
        Kind::kAtomicRequest,
        bytes_of(AtomicRequest{number_, op, asked_->key.atomic_token, asked_->remote_address,
                               asked_->operand, asked_->compare}));
}

bool SoftwareAtomics::on_reply(const AtomicReply& reply) {
    if (!asked_ || reply.number != number_) return true;
    if (reply.refused != 0) return false;
    finish_atomic(*std::exchange(asked_, nullptr), reply.result, resources_.mailbox);
    return true;
}

void SoftwareAtomics::abandon() {
    if (asked_) finish(*std::exchange(asked_, nullptr), true, resources_.mailbox);
}

std::string SoftwareAtomics::describe() const {
    return fmt::format("an atomic of 8 bytes at its address {:#x}", asked_->remote_address);
}

Transfer* SoftwareAtomics::on_request(const AtomicRequest& request,
                                      std::function<void()> answered) {
    if (serving_) return nullptr;
    if (request.number == reply_.number) notices_.queue(Kind::kAtomicReply, bytes_of(reply_));
    if (request.number != reply_.number + 1) return nullptr;

    reply_ = {request.number, 0, 0};
    const auto key = resources_.domain.cache.key_for_atomic(request.token, request.address);
    if (!key || (request.op != AtomicOp::kFetchAdd && request.op != AtomicOp::kCompareSwap)) {
        reply_.refused = 1;
        notices_.queue(Kind::kAtomicReply, bytes_of(reply_));
        return nullptr;
    }
    if (!service_) service_ = std::make_unique<Service>();
    Service& service = *service_;
    service.owner = this;
    service.answered = std::move(answered);
    service.run = answer;
    service.internal = true;
    service.op =
        request.op == AtomicOp::kFetchAdd ? Transfer::Op::kFetchAdd : Transfer::Op::kCompareSwap;
    service.local = &reply_.result;
    service.remote_address = request.address;
    service.key = *key;
    service.operand = request.operand;
    service.compare = request.compare;
    serving_ = true;
    return &service;
}

void SoftwareAtomics::answer(Completion& service) {
    SoftwareAtomics& self = *static_cast<Service&>(service).owner;
    self.serving_ = false;
    self.reply_.refused = service.failed ? 1 : 0;
    self.notices_.queue(Kind::kAtomicReply, bytes_of(self.reply_));
    self.service_->answered();
}

}  // namespace openib
