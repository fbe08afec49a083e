#include "btl_openib/window/responder.h"

namespace openib::window {

Responder::~Responder() {
    for (const Queued& request : queue_) {
        if (request.origin) messenger_.engine.release(*request.origin);
    }
    for (const auto& [rank, request] : parked_) messenger_.engine.release(*request.origin);
}

bool Responder::on_request(Peer& origin, const Header& header, ByteView body) {
    const uint32_t flags = header.word;
    if (flags == (kQuery | kWantsReply)) [[unlikely]]
        return on_query(origin, body);
    AccessList list;
    if (!decode_accesses(body, list) || (list.fetched_bytes != 0 && !(flags & kWantsReply)))
        return false;
    if (flags & ~kWantsReply) return on_locking_request(origin, header, body, list);
    serve(origin, flags, list);
    // A neighbour that moves the lock on in shared memory tells us with an empty request.
    if (memory_.state.queued != 0) [[unlikely]]
        admit_queued();
    return true;
}

bool Responder::on_query(Peer& origin, ByteView body) {
    if (body.size() != sizeof(LoanRequest)) return false;
    const auto reply = [&](const auto& answer) {
        messenger_.send(origin, kReplyTag, 0, sizeof answer,
                        [&](std::byte* to) { std::memcpy(to, &answer, sizeof answer); });
    };
    memory_.dynamic() ? reply(leases_.grant(origin, *read_plain<LoanRequest>(body)))
                      : reply(descriptor_);
    return true;
}

bool Responder::on_locking_request(Peer& origin, const Header& header, ByteView body,
                                   const AccessList& list) {
    const uint32_t flags = header.word;
    const uint32_t mode = flags & kLockFlags;
    if ((flags & ~(kLockFlags | kUnlock | kParked)) != kWantsReply || mode == kLockFlags)
        return false;
    const std::lock_guard hold(lock_);
    TicketLock& lock = memory_.state.lock;
    const auto kept = [&](uint32_t ticket) {
        messenger_.engine.retain(origin);
        return Queued{&origin, header, ticket, {body.begin(), body.end()}};
    };
    if (flags & kParked) {
        if (mode != kLockExclusive || parked_.contains(header.rank)) return false;
        parked_.emplace(header.rank, kept(0));
    } else if (mode == 0) {
        const auto holder = holders_.extract(header.rank);
        if (!holder) return false;
        serve_holder(origin, header, list, holder.mapped());
    } else {
        Hold entered = mode == kLockShared ? lock.try_overtake(0) : Hold::kNone;
        const uint32_t ticket = entered == Hold::kNone ? lock.take_ticket() : 0;
        if (entered == Hold::kNone) entered = lock.try_enter(ticket, mode == kLockExclusive);
        entered == Hold::kNone ? enqueue(kept(ticket))
                               : serve_holder(origin, header, list, entered);
    }
    admit_under_lock();
    return true;
}

// The count rises before the next look at the lock: a neighbour that leaves it later sees that.
void Responder::enqueue(Queued request) {
    queue_.push_back(std::move(request));
    ++memory_.state.queued;
}

void Responder::admit_queued() {
    const std::lock_guard hold(lock_);
    admit_under_lock();
}

void Responder::admit_under_lock() {
    TicketLock& lock = memory_.state.lock;
    for (; !queue_.empty(); queue_.pop_front(), --memory_.state.queued) {
        Queued& next = queue_.front();
        const Hold hold = lock.try_enter(next.ticket, next.wants(kLockExclusive));
        if (hold == Hold::kNone) return;
        next.origin ? serve_queued(next, hold) : lock.leave(hold);
    }
}

// Its ticket stays in the queue as a spare.
void Responder::overtake(Queued& reader) {
    const Hold hold = memory_.state.lock.try_overtake(reader.periods);
    if (hold != Hold::kNone) serve_queued(reader, hold);
}

void Responder::admit_readers() {
    for (Queued& each : queue_) {
        if (each.wants(kLockShared)) overtake(each);
    }
}

void Responder::serve_queued(Queued& request, Hold hold) {
    AccessList list;
    decode_accesses(request.body, list);
    serve_holder(*request.origin, request.header, list, hold);
    messenger_.engine.release(*std::exchange(request.origin, nullptr));
}

void Responder::serve_holder(Peer& origin, const Header& header, const AccessList& list,
                             Hold hold) {
    serve(origin, header.word, list);
    if (header.word & kUnlock) {
        memory_.state.lock.leave(hold);
    } else {
        holders_[header.rank] = hold;
    }
}

Responder::Queued* Responder::queued_by(uint32_t rank, uint32_t mode) {
    const auto found = std::ranges::find_if(
        queue_, [=](const Queued& each) { return each.wants(mode) && each.header.rank == rank; });
    return found == queue_.end() ? nullptr : &*found;
}

void Responder::let_overtake(uint32_t rank) {
    const std::lock_guard hold(lock_);
    Queued* reader = queued_by(rank, kLockShared);
    if (!reader) return;
    ++reader->periods;
    overtake(*reader);
    admit_readers();
    admit_under_lock();
}

bool Responder::take_spare_ticket(uint32_t ticket) {
    const std::lock_guard hold(lock_);
    if (!memory_.state.lock.is_waiting(ticket)) return false;
    const auto later = std::ranges::find_if(queue_, [ticket](const Queued& each) {
        return static_cast<int32_t>(each.ticket - ticket) > 0;
    });
    queue_.insert(later, {nullptr, {}, ticket, {}});
    ++memory_.state.queued;
    admit_readers();
    admit_under_lock();
    return true;
}

void Responder::park(uint32_t rank, uint64_t periods) {
    const std::lock_guard hold(lock_);
    Queued* writer = queued_by(rank, kLockExclusive);
    if (!writer || parked_.contains(rank) || !memory_.state.lock.must_step_aside(periods)) return;
    messenger_.notify(*writer->origin, Notice::kSteppedAside);
    messenger_.engine.wake_behind_messages(*writer->origin);
    parked_.emplace(rank, std::exchange(*writer, {nullptr, {}, writer->ticket, {}}));
    admit_under_lock();
}

bool Responder::resume(uint32_t rank) {
    const std::lock_guard hold(lock_);
    const auto parked = parked_.extract(rank);
    if (!parked) return false;
    parked.mapped().ticket = memory_.state.lock.take_ticket();
    enqueue(std::move(parked.mapped()));
    admit_under_lock();
    return true;
}

void Responder::serve(Peer& origin, uint32_t flags, const AccessList& list) {
    const size_t size = list.fetched_bytes;
    if (sizeof(Header) + size > kRingPayload) {
        Engine& engine = messenger_.engine;
        Buffer* reply = engine.allocate(origin, sizeof(Header) + size);
        std::byte* message = payload_of(*reply);
        const Header header = messenger_.header(carry_out(list, message + sizeof(Header)));
        std::memcpy(message, &header, sizeof header);
        engine.send(origin, reply, kReplyTag, sizeof header + size, nullptr);
        return;
    }
    // Not straight into the ring: an update can wait for a neighbour, and the engine must not.
    std::array<std::byte, kRingPayload> fetched;
    const uint32_t refused = carry_out(list, fetched.data());
    if (flags & kWantsReply) {
        messenger_.send(origin, kReplyTag, refused, size,
                        [&](std::byte* to) { copy_short(to, fetched.data(), size); });
    } else if (refused != 0) {
        messenger_.notify(origin, Notice::kRefusal);
    }
}

// Returns the mask of the accesses that were out of range.
uint32_t Responder::carry_out(const AccessList& list, std::byte* fetched) {
    uint32_t refused = 0;
    for (size_t index = 0; index < list.count; ++index) {
        const Access& access = list.accesses[index];
        const size_t size = access.header.fetches() ? access.header.size : 0;
        if (!memory_.apply(access, fetched)) [[unlikely]] {
            refused |= 1U << index;
            std::memset(fetched, 0, size);
        }
        fetched += size;
    }
    return refused;
}

}  // namespace openib::window
