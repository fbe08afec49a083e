// A message that came before its receive.
#pragma once

#include "btl_openib/match/endpoint.h"
#include "btl_openib/match/unexpected.h"

namespace openib::match {

// An eager one's data follows it in memory. One with kReadyToSend is an AnnouncedMessage. One with
// kSynchronous from this process itself has any size, and its data is still with its send.
struct Message : UnexpectedEntry {
    Opcode opcode;
    bool claimed;  // by a matched probe
    SendId id;     // unless it is kEager
    size_t size;
    Endpoint* endpoint;
    uint64_t number;  // Loans counts arrivals with it, and leaves it 0 while nobody is in debt
};

struct AnnouncedMessage : Message, Hook<AnnouncedMessage> {
    // Its send is small and waits for room, among its sender's others in Loans.
    bool is_blocked() const { return Hook<AnnouncedMessage>::linked(); }
    void unblock() { Hook<AnnouncedMessage>::unlink(); }

    ByteView head() const { return {reinterpret_cast<const std::byte*>(this + 1), head_size}; }

    RendezvousReceive* rendezvous;
    uint32_t head_size;  // the first of its data, which follows it in memory
    bool may_buffer;
    bool buffered;  // it is fetched without a receive, and its send ends then
};

inline AnnouncedMessage* as_announced(Message& message) {
    return message.opcode == Opcode::kReadyToSend ? static_cast<AnnouncedMessage*>(&message)
                                                  : nullptr;
}

}  // namespace openib::match
