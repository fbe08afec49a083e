#include "btl_openib/rma/software_atomics.h"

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
    control_.notify(Kind::kAtomicRequest,
                    AtomicRequest{number_, op, asked_->key.atomic_token, asked_->remote_address,
                                  asked_->operand, asked_->compare});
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

Transfer* SoftwareAtomics::on_request(const AtomicRequest& request) {
    if (serving_) return nullptr;
    if (request.number == reply_.number) control_.notify(Kind::kAtomicReply, reply_);
    if (request.number != reply_.number + 1) return nullptr;

    reply_ = {request.number, 0, 0};
    const auto key = resources_.cache.key_for_atomic(request.token, request.address);
    if (!key || (request.op != AtomicOp::kFetchAdd && request.op != AtomicOp::kCompareSwap)) {
        reply_.refused = 1;
        control_.notify(Kind::kAtomicReply, reply_);
        return nullptr;
    }
    if (!service_) service_ = std::make_unique<Service>();
    Service& service = *service_;
    service.owner = this;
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
    self.control_.notify(Kind::kAtomicReply, self.reply_);
    self.control_.pump();
}

}  // namespace openib
