#include "btl_openib/gpu/lender.h"

namespace openib::gpu {
namespace {

constexpr Duration kLongestStall = std::chrono::milliseconds(20);

}  // namespace

Region* Lender::expose(const void* address, size_t size) {
    if (!pool_.usable(address)) return nullptr;
    while (++last_ticket_ == 0 || exposed_.contains(last_ticket_)) continue;  // 0 stands for none
    Exposure& exposure = exposed_[last_ticket_];
    const auto begin = reinterpret_cast<uintptr_t>(address);
    exposure.bytes = {begin, begin + size};
    exposure.remote.on_gpu = true;
    exposure.remote.staging_ticket = last_ticket_;
    exposure.remote.staging_kib = chunk_size_ >> 10;
    return &exposure;
}

void Lender::on_request(Peer& peer, uint64_t number, const LoanRequest& request) {
    engine_.retain(peer);
    waiting_.push_back({request, &peer, number});
}

void Lender::on_return(Peer& peer, uint64_t loan) {
    const auto lent = loans_.take_back(peer, loan);
    if (!lent) return;
    pool_.give_back(lent->chunk);
    engine_.release(peer);
}

// Its adapter may still be reading what it was lent, and must not find another peer's data there.
// A lost peer is never freed, so it needs no release.
void Lender::on_peer_lost(const Peer& peer) {
    std::erase_if(waiting_, [&](const Asked& asked) { return asked.peer == &peer; });
    pool_.write_off(loans_.write_off(peer).size());
}

int Lender::advance() {
    for (; !waiting_.empty(); waiting_.pop_front()) {
        StagingPool::Chunk* chunk = pool_.take(waiting_.front().source());
        if (!chunk) break;
        fill(waiting_.front(), *chunk);
    }
    if (!waiting_.empty() && !pool_.is_copying()) relieve_stall();
    return pool_.advance();
}

bool Lender::is_exposed(const LoanRequest& request) const {
    const auto found = exposed_.find(request.ticket);
    const AddressRange wanted{request.address, request.address + request.size};
    return found != exposed_.end() && wanted.begin < wanted.end && request.size <= chunk_size_ &&
           request.rights == kRemoteRead && found->second.bytes.contains(wanted);
}

void Lender::fill(const Asked& asked, StagingPool::Chunk& chunk) {
    // A loan that is refused, or whose grant cannot be sent, ends at once.
    const auto answer = [this, asked, &chunk](uint64_t size) {
        const uint32_t loan = loans_.open(*asked.peer, {&chunk});
        const Grant grant{{loan, reinterpret_cast<uintptr_t>(chunk.bytes()), size},
                          size != 0 ? chunk.region->remote : RemoteKey{}};
        if (!send(engine_, *asked.peer, {Message::Kind::kGrant, asked.number, {}, grant}) ||
            size == 0)
            on_return(*asked.peer, loan);
    };
    if (!is_exposed(asked)) return answer(0);
    pool_.copy(chunk, asked.source(), asked.size, Accelerator::Direction::kToHost,
               [answer, size = asked.size] { answer(size); });
    last_filled_ = Clock::now();
}

// A reader that has left MPI keeps its loans. That must not stop the other readers for good, so one
// that holds none gets a chunk beyond the pool's size.
void Lender::relieve_stall() {
    if (Clock::now() - last_filled_ < kLongestStall) return;
    last_filled_ = Clock::now();
    const auto starved = std::ranges::find_if(waiting_, [&](const Asked& asked) {
        return std::ranges::none_of(loans_.entries(),
                                    [&](const auto& loan) { return loan.borrower == asked.peer; });
    });
    if (starved == waiting_.end()) return;
    if (StagingPool::Chunk* chunk = pool_.make(starved->source())) {
        fill(*starved, *chunk);
        waiting_.erase(starved);
    }
}

}  // namespace openib::gpu
