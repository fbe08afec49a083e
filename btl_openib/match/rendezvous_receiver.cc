#include "btl_openib/match/rendezvous_receiver.h"

#include <algorithm>
#include <utility>

namespace openib::match {
namespace {

// The heap is slow for more than a few blocks of a size at a time, as a stream of messages needs.
constexpr size_t kMostSpares = 64;

// What has been asked for comes even if the application leaves MPI, and then waits in the engine,
// which pauses all peers at 8 MiB. So senders share a window. Each has a least part of its own,
// because those that hold the rest may be computing.
constexpr size_t kSharedWindow = size_t{4} << 20;
constexpr size_t kLeastWindow = size_t{512} << 10;

template <class Item>
Item& append_to(std::list<Item>& list, std::list<Item>& spares) {
    if (spares.empty()) return list.emplace_back();
    list.splice(list.end(), spares, spares.begin());
    std::destroy_at(&list.back());
    return *std::construct_at(&list.back());
}

}  // namespace

RendezvousReceive* RendezvousReceiver::open(Endpoint& from, const ReadyToSend& ready,
                                            ByteView rest) {
    RendezvousReceive& rendezvous = append_to(active_, spares_);
    rendezvous.owner = this;
    rendezvous.place = std::prev(active_.end());
    rendezvous.endpoint = &from;
    rendezvous.id = ready.id;
    rendezvous.size = ready.size;
    if (ready.flags & ReadyToSend::kHasHead) {
        rendezvous.covered = rest.size();
        if (ready.flags == ReadyToSend::kHasHead && !rest.empty() && rest.size() < ready.size)
            return &rendezvous;
    } else if (add_extent(rendezvous, rest) &&
               (!rendezvous.more_extents ||
                awaiting_extents_.try_emplace({&from, ready.id}, &rendezvous).second)) {
        return &rendezvous;
    }
    close(rendezvous);
    return nullptr;
}

void RendezvousReceiver::match(RendezvousReceive& rendezvous, Receive& receive) {
    if (!rendezvous.buffered) return begin(rendezvous, receive);
    rendezvous.buffered->matched = &receive;
    hand_over_buffered(rendezvous);
}

void RendezvousReceiver::abandon(RendezvousReceive& rendezvous) {
    rendezvous.abandoned = true;
    if (rendezvous.buffered) {
        hand_over_buffered(rendezvous);
    } else if (!rendezvous.more_extents) {
        close(rendezvous);
    }
}

bool RendezvousReceiver::is_fetching(const Endpoint& from, uint64_t id) {
    if (!fetching_) {
        fetching_.emplace();
        for (const RendezvousReceive& rendezvous : active_) {
            if (rendezvous.receive && !(rendezvous.buffered && rendezvous.buffered->whole))
                fetching_->emplace(rendezvous.endpoint, rendezvous.id);
        }
    }
    return fetching_->contains({&from, id});
}

void RendezvousReceiver::buffer(RendezvousReceive& rendezvous) {
    rendezvous.buffered = std::make_unique<RendezvousReceive::Buffered>();
    RendezvousReceive::Buffered& buffered = *rendezvous.buffered;
    buffered.bytes.resize(rendezvous.size);
    buffered.fetch.data = {buffered.bytes.data(), rendezvous.size, nullptr};
    begin(rendezvous, buffered.fetch);
}

bool RendezvousReceiver::deliver_extent(Endpoint& from, ByteView bytes) {
    const auto extent = read_plain<Loan>(bytes);
    if (!extent) return false;
    const auto found = awaiting_extents_.find({&from, extent->number});
    if (found == awaiting_extents_.end() || !add_extent(*found->second, bytes)) return false;
    RendezvousReceive& rendezvous = *found->second;
    if (!rendezvous.more_extents) awaiting_extents_.erase(found);
    if (rendezvous.receive) {
        advance(rendezvous);
    } else if (rendezvous.abandoned) {
        abandon(rendezvous);
    }
    return true;
}

bool RendezvousReceiver::deliver_data(Endpoint& from, ByteView bytes) {
    const auto found = pulls_.find(&from);
    if (found == pulls_.end()) return false;
    Pulls& pulls = found->second;
    RendezvousReceive& first = *pulls.messages.front();
    const size_t end = &first == pulls.unasked ? first.asked : first.size;
    if (bytes.size() > end - first.covered) return false;
    Receive& receive = *first.receive;
    receive.store(first.covered, bytes, packer_);
    const size_t stored = std::min(bytes.size(), receive.data.size - first.covered);
    first.covered += stored;
    if (pulls.has_window) {
        pulls.outstanding -= stored;
        outstanding_ -= stored;
        if (pulls.unasked) ask(pulls);
    }
    if (first.covered != receive.data.size) return true;
    pulls.messages.pop();
    if (pulls.messages.empty()) pulls_.erase(found);
    first.pulling = false;
    finish_if_whole(first);
    return true;
}

bool RendezvousReceiver::stores_data_plainly(const Endpoint& from) const {
    const auto found = pulls_.find(&from);
    if (found == pulls_.end()) return false;
    const RendezvousReceive& first = *found->second.messages.front();
    return !first.buffered && !first.receive->data.layout;
}

size_t RendezvousReceiver::add_endpoints_in_use(EndpointSet& in_use) const {
    for (const RendezvousReceive& rendezvous : active_) in_use.insert(rendezvous.endpoint);
    return active_.size();
}

void RendezvousReceiver::close(RendezvousReceive& rendezvous) {
    if (spare_reads_.size() < kMostSpares)
        spare_reads_.splice(spare_reads_.begin(), rendezvous.reads);
    if (spares_.size() < kMostSpares && !rendezvous.buffered) {
        spares_.splice(spares_.begin(), active_, rendezvous.place);
    } else {
        active_.erase(rendezvous.place);
    }
}

bool RendezvousReceiver::add_extent(RendezvousReceive& rendezvous, ByteView bytes) {
    const auto extent = read_plain<Loan>(bytes);
    if (!extent || extent->size > rendezvous.size - rendezvous.announced) return false;
    const ByteView key = bytes.subspan(sizeof *extent);
    if (key.size() > kMaxKeySize) return false;

    if (extent->size != 0) {
        Read& read = append_to(rendezvous.reads, spare_reads_);
        read.size = extent->size;
        read.remote_address = extent->address;
        read.remote_key.size = key.size();
        copy_bytes(key, read.remote_key.bytes.data());
        rendezvous.announced += extent->size;
    }
    rendezvous.more_extents = extent->size != 0 && rendezvous.announced < rendezvous.size;
    return true;
}

void RendezvousReceiver::begin(RendezvousReceive& rendezvous, Receive& receive) {
    receive.fit(rendezvous.size);
    rendezvous.receive = &receive;
    rendezvous.covered = std::min(rendezvous.covered, receive.data.size);
    if (fetching_) fetching_->emplace(rendezvous.endpoint, rendezvous.id);
    rendezvous.may_read = receive.data.is_contiguous();
    advance(rendezvous);
}

// Reads the new extents, and after the last of them pulls whatever is left. If a thread is already
// starting reads, it takes the new extents too.
void RendezvousReceiver::advance(RendezvousReceive& rendezvous) {
    if (rendezvous.starting_reads) return;
    const size_t wanted = rendezvous.receive->data.size;
    rendezvous.starting_reads = true;
    while (const size_t untried = rendezvous.reads.size() - rendezvous.reads_tried) {
        Read& read = *std::prev(rendezvous.reads.end(), static_cast<ptrdiff_t>(untried));
        ++rendezvous.reads_tried;
        if (rendezvous.may_read && rendezvous.covered < wanted) start_read(rendezvous, read);
    }
    rendezvous.starting_reads = false;
    if (rendezvous.more_extents) return;
    rendezvous.covered == wanted ? finish_if_whole(rendezvous) : pull(rendezvous);
}

void RendezvousReceiver::pull(RendezvousReceive& rendezvous) {
    Pulls& pulls = pulls_[rendezvous.endpoint];
    pulls.has_window = rendezvous.endpoint->delivers_data_unattended();
    rendezvous.pulling = true;
    rendezvous.owes_fin = rendezvous.reads_under_way != 0 || !pulls.has_window;
    rendezvous.asked = rendezvous.covered;
    pulls.messages.push(&rendezvous);
    if (!pulls.unasked) pulls.unasked = &rendezvous;
    ask(pulls);
}

void RendezvousReceiver::ask(Pulls& pulls) {
    while (RendezvousReceive* rendezvous = pulls.unasked) {
        const size_t wanted = rendezvous->receive->data.size - rendezvous->asked;
        size_t size = wanted;
        if (pulls.has_window) {
            size = allowance(pulls, wanted);
            if (size == 0) return;
            pulls.outstanding += size;
            outstanding_ += size;
        }
        const bool more = size != wanted;
        const uint32_t flags = more ? ClearToSend::kMore
                                    : background_.flags_for_sender(rendezvous->size) |
                                          (rendezvous->owes_fin ? 0 : ClearToSend::kEnds);
        const size_t from = std::exchange(rendezvous->asked, rendezvous->asked + size);
        rendezvous->endpoint->send_control(
            Opcode::kClearToSend, ClearToSend{rendezvous->id, flags, from, rendezvous->asked});
        if (more) return;
        pulls.unasked = rendezvous->next;
    }
}

// A part of a message is worth asking for once a quarter of the window is free.
size_t RendezvousReceiver::allowance(const Pulls& pulls, size_t wanted) const {
    const size_t others = outstanding_ - pulls.outstanding;
    const size_t window = kSharedWindow - std::min(others, kSharedWindow - kLeastWindow);
    const size_t room = window - std::min(pulls.outstanding, window);
    if (wanted <= room) return wanted;
    return room >= window / 4 ? room : 0;
}

void RendezvousReceiver::start_read(RendezvousReceive& rendezvous, Read& read) {
    const Data& data = rendezvous.receive->data;
    const size_t size = std::min(read.size, data.size - rendezvous.covered);
    read.run = on_read;
    read.background = background_.holds(*rendezvous.receive);
    read.rendezvous = &rendezvous;
    read.local = data.bytes + rendezvous.covered;
    read.into_gpu = data.is_on_gpu();
    read.size = size;
    // Counted first, because another thread may complete it before we have the lock again.
    ++rendezvous.reads_under_way;
    const auto status = lock_.without([&] { return rendezvous.endpoint->read(read); });
    if (status != Endpoint::ReadStatus::kStarted) --rendezvous.reads_under_way;
    if (status == Endpoint::ReadStatus::kRefused) {
        rendezvous.may_read = false;
    } else {
        rendezvous.covered += size;
    }
}

void RendezvousReceiver::on_read(Completion& completion) {
    auto& read = static_cast<Read&>(completion);
    RendezvousReceive& rendezvous = *read.rendezvous;
    RendezvousReceiver& self = *rendezvous.owner;
    rendezvous.endpoint->end_read(read);
    const auto guard = self.lock_.guard();
    if (self.background_.closed) return;
    if (read.failed) rendezvous.receive->outcome = Outcome::kPeerLost;
    --rendezvous.reads_under_way;
    self.finish_if_whole(rendezvous);
}

void RendezvousReceiver::finish_if_whole(RendezvousReceive& rendezvous) {
    if (rendezvous.more_extents || rendezvous.starting_reads || rendezvous.pulling ||
        rendezvous.reads_under_way != 0) {
        return;
    }
    if (rendezvous.owes_fin) {
        rendezvous.endpoint->send_control(
            Opcode::kFin, Fin{rendezvous.id, background_.flags_for_sender(rendezvous.size)});
    }
    if (fetching_) fetching_->extract({rendezvous.endpoint, rendezvous.id});
    if (rendezvous.buffered) {
        rendezvous.buffered->whole = true;
        rendezvous.reads.clear();
        hand_over_buffered(rendezvous);
    } else {
        finish(*rendezvous.receive);
        close(rendezvous);
    }
}

// Does nothing until the data is whole and the message has been matched or abandoned.
void RendezvousReceiver::hand_over_buffered(RendezvousReceive& rendezvous) {
    const RendezvousReceive::Buffered& buffered = *rendezvous.buffered;
    if (!buffered.whole || (!buffered.matched && !rendezvous.abandoned)) return;
    if (Receive* receive = buffered.matched) {
        receive->fit(rendezvous.size);
        receive->store(0, buffered.bytes, packer_);
        if (buffered.fetch.outcome == Outcome::kPeerLost) receive->outcome = Outcome::kPeerLost;
        finish(*receive);
    }
    close(rendezvous);
}

}  // namespace openib::match
