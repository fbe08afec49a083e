#include "btl_openib/window/responder.h"

namespace openib::window {

Responder::~Responder() {
    for (const Queued& request : queue_) {
        if (request.origin) messenger_.engine.release(*request.origin);
    }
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
    if (body.size() != sizeof(Query)) return false;
    const Descriptor answer =
        memory_.dynamic() ? leases_.grant(*read_plain<Query>(body)) : descriptor_;
    messenger_.send(origin, kReplyTag, 0, sizeof answer,
                    [&](std::byte* to) { std::memcpy(to, &answer, sizeof answer); });
    return true;
}

bool Responder::on_locking_request(Peer& origin, const Header& header, ByteView body,
                                   const AccessList& list) {
    const uint32_t flags = header.word;
    const uint32_t mode = flags & kLockFlags;
    if ((flags & ~(kLockFlags | kUnlock)) != kWantsReply || mode == kLockFlags) return false;
    const std::lock_guard hold(lock_);
    if (mode == 0 && holders_ == 0) return false;
    const uint32_t ticket = mode == 0 ? 0 : memory_.state.lock.take_ticket();
    if (mode == 0 || try_enter(header, ticket)) {
        serve(origin, flags, list);
    } else {
        messenger_.engine.retain(origin);
        queue_.push_back({&origin, header, ticket, {body.begin(), body.end()}});
        // Before the next look at the lock: a neighbour that leaves it later sees this.
        ++memory_.state.queued;
    }
    admit_under_lock();
    return true;
}

void Responder::admit_queued() {
    const std::lock_guard hold(lock_);
    admit_under_lock();
}

void Responder::admit_under_lock() {
    TicketLock& lock = memory_.state.lock;
    for (; !queue_.empty(); queue_.pop_front(), --memory_.state.queued) {
        Queued& next = queue_.front();
        if (next.origin) {
            if (!try_enter(next.header, next.ticket)) return;
            serve_queued(next);
        } else {
            if (!lock.try_enter(next.ticket, false)) return;
            lock.leave(false);
        }
    }
}

void Responder::serve_queued(Queued& request) {
    AccessList list;
    decode_accesses(request.body, list);
    serve(*request.origin, request.header.word, list);
    messenger_.engine.release(*std::exchange(request.origin, nullptr));
}

void Responder::let_overtake(uint32_t rank) {
    const std::lock_guard hold(lock_);
    const auto reader = std::ranges::find_if(queue_, [rank](const Queued& each) {
        return each.origin && each.header.rank == rank && (each.header.word & kLockShared);
    });
    if (reader == queue_.end() || !memory_.state.lock.try_overtake()) return;
    ++holders_;
    held_exclusively_ = false;
    serve_queued(*reader);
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
    admit_under_lock();
    return true;
}

bool Responder::try_enter(const Header& header, uint32_t ticket) {
    const bool exclusive = header.word & kLockExclusive;
    if (!memory_.state.lock.try_enter(ticket, exclusive)) return false;
    ++holders_;
    held_exclusively_ = exclusive;
    return true;
}

void Responder::serve(Peer& origin, uint32_t flags, const AccessList& list) {
    const size_t size = list.fetched_bytes;
    if (sizeof(Header) + size > kRingPayload) {
        Engine& engine = messenger_.engine;
        Buffer* reply = engine.allocate(origin, sizeof(Header) + size);
        std::byte* message = payload_of(*reply);
        const Header header = messenger_.header(carry_out(flags, list, message + sizeof(Header)));
        std::memcpy(message, &header, sizeof header);
        engine.send(origin, reply, kReplyTag, sizeof header + size, nullptr);
        return;
    }
    // Not straight into the ring: an update can wait for a neighbour, and the engine must not.
    std::array<std::byte, kRingPayload> fetched;
    const uint32_t refused = carry_out(flags, list, fetched.data());
    if (flags & kWantsReply) {
        messenger_.send(origin, kReplyTag, refused, size,
                        [&](std::byte* to) { copy_short(to, fetched.data(), size); });
    } else if (refused != 0) {
        messenger_.notify(origin, Notice::kRefusal);
    }
}

// Returns the mask of the accesses that were out of range.
uint32_t Responder::carry_out(uint32_t flags, const AccessList& list, std::byte* fetched) {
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
    if (flags & kUnlock) {
        --holders_;
        memory_.state.lock.leave(held_exclusively_);
    }
    return refused;
}

}  // namespace openib::window
