#include "btl_openib/gpu/lender.h"

#include <unordered_set>

namespace openib::gpu {
namespace {

constexpr Duration kLongestStall = std::chrono::milliseconds(20);

// Never 0, which stands for no ticket.
template <class Table>
uint32_t unused_ticket(uint32_t& last, const Table& table) {
    while (++last == 0 || table.contains(last)) continue;
    return last;
}

}  // namespace

Lender::Lender(Engine& engine, Accelerator& accelerator, size_t chunk_size, Counters& counters)
    : engine_(engine),
      accelerator_(accelerator),
      counters_(counters),
      chunk_size_(chunk_size),
      pool_(engine, accelerator, chunk_size, kRemoteRead) {}

Region* Lender::expose(const void* address, size_t size) {
    if (!pool_.usable(address)) return nullptr;
    const uint32_t ticket = unused_ticket(last_ticket_, exposed_);
    Exposure& exposure = exposed_[ticket];
    exposure.begin = reinterpret_cast<uintptr_t>(address);
    exposure.size = size;
    exposure.remote.on_gpu = true;
    exposure.remote.staging_ticket = ticket;
    exposure.remote.staging_kib = chunk_size_ >> 10;
    return &exposure;
}

void Lender::on_request(Peer& peer, const Message& request) {
    engine_.retain(peer);
    waiting_.push_back({&peer, request});
}

void Lender::on_return(const Peer& peer, uint32_t loan) {
    const auto found = lent_.find(loan);
    if (found == lent_.end() || found->second.peer != &peer) return;
    end(found->second);
    lent_.erase(found);
}

// Its adapter may still be reading what it was lent, and must not find another peer's data there.
// A lost peer is never freed, so it needs no release.
void Lender::on_peer_lost(const Peer& peer) {
    std::erase_if(waiting_, [&](const Loan& loan) { return loan.peer == &peer; });
    pool_.write_off(
        std::erase_if(lent_, [&](const auto& one) { return one.second.peer == &peer; }));
}

int Lender::advance() {
    for (; !waiting_.empty(); waiting_.pop_front()) {
        StagingPool::Chunk* chunk = pool_.take(waiting_.front().source());
        if (!chunk) break;
        fill(waiting_.front(), *chunk);
    }
    if (!waiting_.empty() && copying_.empty()) relieve_stall();

    int announced = 0;
    for (; !copying_.empty(); copying_.pop_front(), ++announced) {
        const Loan& loan = copying_.front();
        if (loan.copy && !accelerator_.finished(loan.copy)) break;
        announce(loan);
    }
    return announced;
}

bool Lender::is_exposed(const Message& request) const {
    const auto found = exposed_.find(request.ticket);
    if (found == exposed_.end() || request.size == 0 || request.size > chunk_size_) return false;
    const uint64_t offset = request.address - found->second.begin;
    return offset <= found->second.size && request.size <= found->second.size - offset;
}

void Lender::fill(Loan loan, StagingPool::Chunk& chunk) {
    const Message& request = loan.request;
    loan.chunk = &chunk;
    if (!is_exposed(request)) {
        send(engine_, *loan.peer, {.kind = Message::Kind::kRefusal, .piece = request.piece});
        return end(loan);
    }
    loan.copy = accelerator_.start_copy(chunk.bytes(), loan.source(), request.size,
                                        Accelerator::Direction::kToHost);
    copying_.push_back(loan);
    counters_.gpu_staged_bytes += request.size;
    last_filled_ = Clock::now();
}

void Lender::announce(const Loan& loan) {
    const uint32_t ticket = unused_ticket(last_ticket_, lent_);
    const Message offer{Message::Kind::kLoan, ticket,
                        loan.request.piece,   reinterpret_cast<uintptr_t>(loan.chunk->bytes()),
                        loan.request.size,    loan.chunk->region()->remote.keys};
    if (!send(engine_, *loan.peer, offer)) return end(loan);
    lent_.emplace(ticket, loan);
}

void Lender::end(const Loan& loan) {
    pool_.give_back(loan.chunk);
    engine_.release(*loan.peer);
}

// A reader that has left MPI keeps its loans. That must not stop the other readers for good, so one
// that holds none gets a chunk beyond the pool's size.
void Lender::relieve_stall() {
    if (Clock::now() - last_filled_ < kLongestStall) return;
    last_filled_ = Clock::now();
    std::unordered_set<const Peer*> borrowers;
    for (const auto& [ticket, loan] : lent_) borrowers.insert(loan.peer);
    const auto starved = std::ranges::find_if(
        waiting_, [&](const Loan& loan) { return !borrowers.contains(loan.peer); });
    if (starved == waiting_.end()) return;
    if (StagingPool::Chunk* chunk = pool_.take_extra(starved->source())) {
        fill(*starved, *chunk);
        waiting_.erase(starved);
    }
}

}  // namespace openib::gpu
