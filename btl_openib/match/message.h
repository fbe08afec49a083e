// A message that came before its receive.
#pragma once

#include "btl_openib/match/endpoint.h"
#include "btl_openib/match/unexpected.h"

namespace openib::match {

// An eager one's data follows it in memory. One with kReadyToSend is an AnnouncedMessage.
struct Message : UnexpectedEntry {
    Opcode opcode;
    bool claimed;  // by a matched probe
    SendId id;     // unless it is kEager
    size_t size;
    Endpoint* endpoint;
    uint64_t number;  // Loans counts arrivals with it, and leaves it 0 while nobody is in debt
};

struct AnnouncedMessage : Message, ListNode {
    // Its send is small and waits for room, among its sender's others in Loans.
    bool is_blocked() const { return linked(); }

    RendezvousReceive* rendezvous;
    bool may_buffer;
    bool buffered;  // it is fetched without a receive, and its send ends then
};

inline AnnouncedMessage* as_announced(Message& message) {
    return message.opcode == Opcode::kReadyToSend ? static_cast<AnnouncedMessage*>(&message)
                                                  : nullptr;
}

}  // namespace openib::match
