#include "btl_openib/gpu/pipeline.h"

namespace openib::gpu {
namespace {

// Starting a copy costs as much as moving this many bytes.
constexpr size_t kLeastPiece = size_t{128} << 10;

// The first piece's copy and the last one's overlap nothing, so a short transfer has short pieces.
size_t piece_size_for(size_t size, size_t chunk_size) {
    return std::min(std::max(std::bit_floor(size / kPipelineDepth), kLeastPiece), chunk_size);
}

}  // namespace

Pipeline::Pipeline(Engine& engine, Accelerator* accelerator, size_t chunk_size, Counters& counters,
                   std::function<void(StagedPart&)> on_part)
    : engine_(engine), chunk_size_(chunk_size), on_part_(std::move(on_part)) {
    if (accelerator) pool_.emplace(engine, *accelerator, chunk_size, kGetDestination, counters);
}

void Pipeline::start(Peer& peer, Transfer& transfer, bool stages_here) {
    size_t largest = chunk_size_;
    if (transfer.key.staging_ticket != 0)
        largest = std::min(largest, std::max<size_t>(transfer.key.staging_kib, 1) << 10);
    const auto job = std::make_shared<Job>(
        Job{peer, Piece::all_of(transfer), piece_size_for(transfer.size, largest), stages_here});
    for (size_t count = 0; count < kPipelineDepth; ++count) issue_next(job);
}

// After a failure, all that is left fails as one piece.
void Pipeline::issue_next(const std::shared_ptr<Job>& job) {
    if (job->rest.size == 0) return;
    const bool failed = job->rest.transfer->failed;
    const Piece piece = job->rest.cut(failed ? SIZE_MAX : job->piece_size);
    StagedPart& part = parts_.try_emplace(++last_number_, piece).first->second;
    part.run = [](Completion& completion) {
        auto& ended = static_cast<StagedPart&>(completion);
        ended.pipeline->on_part_(ended);
    };
    part.pipeline = this;
    part.job = job;
    part.number = last_number_;
    if (failed) return retire(part, true);
    if (part.key.staging_ticket == 0) return make_ready(part);
    part.awaits_loan = true;
    const LoanRequest request{part.remote_address, part.size, kRemoteRead, part.key.staging_ticket};
    if (!send(engine_, job->peer, {Message::Kind::kRequest, part.number, request}))
        retire(part, true);
}

void Pipeline::on_grant(const Peer& peer, uint64_t number, const Grant& grant) {
    const auto found = parts_.find(number);
    if (found == parts_.end()) return;
    StagedPart& part = found->second;
    if (&part.job->peer != &peer || !std::exchange(part.awaits_loan, false)) return;
    if (grant.loan.size != part.size) return retire(part, true);
    part.loan = grant.loan.number;
    part.remote_address = grant.loan.address;
    part.key = {.keys = grant.key.keys};
    make_ready(part);
}

// The engine fails the parts that it has.
void Pipeline::on_peer_lost(const Peer& peer) {
    std::vector<StagedPart*> unanswered;
    for (auto& [number, part] : parts_) {
        if (part.awaits_loan && &part.job->peer == &peer) unanswered.push_back(&part);
    }
    for (StagedPart* part : unanswered) retire(*part, true);
}

// A chunk is taken only once nothing more is needed of the peer's processor, so none is held for as
// long as a peer computes.
void Pipeline::make_ready(StagedPart& part) {
    if (!part.job->stages_here) return engine_.start(part.job->peer, part);
    StagingPool::Chunk* chunk = waiting_.empty() ? pool_->take(part.piece.local()) : nullptr;
    chunk ? begin(part, *chunk) : waiting_.push_back(&part);
}

void Pipeline::begin(StagedPart& part, StagingPool::Chunk& chunk) {
    part.chunk = &chunk;
    part.local = chunk.bytes();
    part.region = chunk.region;
    if (part.op == Transfer::Op::kGet) return engine_.start(part.job->peer, part);
    pool_->copy(chunk, part.piece.local(), part.size, Accelerator::Direction::kToHost,
                [this, &part] { engine_.start(part.job->peer, part); });
}

void Pipeline::on_transferred(StagedPart& part) {
    if (part.loan) send(engine_, part.job->peer, {Message::Kind::kReturn, *part.loan});
    if (part.failed || !part.chunk || part.op == Transfer::Op::kPut)
        return retire(part, part.failed);
    pool_->copy(*part.chunk, part.piece.local(), part.size, Accelerator::Direction::kToGpu,
                [this, &part] { retire(part, false); });
}

void Pipeline::retire(StagedPart& part, bool failed) {
    const auto keeps_part = parts_.extract(part.number);
    if (part.piece.count(failed)) finished.push(part.piece.transfer);
    if (part.chunk && waiting_.empty()) {
        pool_->give_back(part.chunk);
    } else if (part.chunk) {
        begin(*waiting_.front(), *part.chunk);
        waiting_.pop_front();
    }
    issue_next(part.job);
}

}  // namespace openib::gpu
