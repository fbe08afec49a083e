// Finds the unexpected message that a kCancel names.
#pragma once

#include <initializer_list>
#include <map>

#include "btl_openib/match/message.h"

namespace openib::match {

// The messages whose senders wait for their receives. Few programs cancel sends, so nothing is
// recorded before start().
class AwaitedMessages {
public:
    void start(std::initializer_list<UnexpectedMessages*> lists) {
        if (started_) return;
        started_ = true;
        for (UnexpectedMessages* list : lists) {
            for (UnexpectedEntry& entry : *list) add(static_cast<Message&>(entry));
        }
    }

    void add(Message& message) {
        if (started_ && is_awaited(message)) by_send_[{message.endpoint, message.id}] = &message;
    }
    void remove(Message& message) {
        if (started_ && is_awaited(message)) by_send_.erase({message.endpoint, message.id});
    }

    Message* find(const Endpoint& from, uint64_t id) const {
        const auto found = by_send_.find({&from, id});
        return found == by_send_.end() ? nullptr : found->second;
    }

private:
    static bool is_awaited(Message& message) {
        const AnnouncedMessage* announced = as_announced(message);
        return announced ? !announced->buffered : message.opcode == Opcode::kSynchronous;
    }

    bool started_ = false;
    std::map<std::pair<const Endpoint*, uint64_t>, Message*> by_send_;
};

}  // namespace openib::match
