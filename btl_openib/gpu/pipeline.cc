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
                   void (*on_piece)(Completion&), void* owner)
    : owner(owner),
      engine_(engine),
      accelerator_(accelerator),
      counters_(counters),
      chunk_size_(chunk_size),
      on_piece_(on_piece) {
    if (accelerator) pool_.emplace(engine, *accelerator, chunk_size, kGetDestination);
}

void Pipeline::start(Peer& peer, Transfer& transfer, bool stages_here) {
    size_t largest = chunk_size_;
    if (transfer.key.staging_ticket != 0)
        largest = std::min(largest, std::max<size_t>(transfer.key.staging_kib, 1) << 10);
    transfer.failed = false;
    const Job job{&peer, &transfer, stages_here, piece_size_for(transfer.size, largest)};
    issue(jobs_.emplace(&transfer, job).first->second);
}

void Pipeline::issue(Job& job) {
    Transfer& whole = *job.transfer;
    while (job.pieces < kPipelineDepth && job.issued < whole.size && !whole.failed) {
        Piece& piece = pieces_[++last_name_];
        piece.run = on_piece_;
        piece.pipeline = this;
        piece.job = &job;
        piece.name = last_name_;
        piece.op = whole.op;
        piece.local = piece.own_bytes = static_cast<std::byte*>(whole.local) + job.issued;
        piece.region = whole.region;
        piece.size = std::min(job.piece_size, whole.size - job.issued);
        piece.remote_address = whole.remote_address + job.issued;
        piece.key = whole.key;
        piece.awaits_loan = whole.key.staging_ticket != 0;
        job.issued += piece.size;
        ++job.pieces;
        if (!piece.awaits_loan) {
            make_ready(piece);
        } else if (!send(engine_, *job.peer,
                         {Message::Kind::kRequest, whole.key.staging_ticket, piece.name,
                          piece.remote_address, piece.size})) {
            whole.failed = true;
            --job.pieces;
            pieces_.erase(last_name_);
        }
    }
    if (job.pieces != 0) return;
    jobs_.erase(&whole);
    finished.push(&whole);
}

void Pipeline::on_answer(const Peer& peer, const Message& answer) {
    const auto found = pieces_.find(answer.piece);
    if (found == pieces_.end()) return;
    Piece& piece = found->second;
    if (piece.job->peer != &peer || !std::exchange(piece.awaits_loan, false)) return;
    if (answer.kind != Message::Kind::kLoan || answer.size != piece.size) return give_up(piece);
    piece.loan = answer.ticket;
    piece.remote_address = answer.address;
    piece.key = {.keys = answer.keys};
    make_ready(piece);
}

// The engine fails the pieces that it has.
void Pipeline::on_peer_lost(const Peer& peer) {
    std::vector<Piece*> unanswered;
    for (auto& [name, piece] : pieces_) {
        if (piece.awaits_loan && piece.job->peer == &peer) unanswered.push_back(&piece);
    }
    for (Piece* piece : unanswered) give_up(*piece);
}

void Pipeline::give_up(Piece& piece) {
    piece.failed = true;
    retire(piece);
}

// A chunk is taken only once nothing more is needed of the peer's processor, so none is held for as
// long as a peer computes.
void Pipeline::make_ready(Piece& piece) {
    if (!piece.job->stages_here) return engine_.start(*piece.job->peer, piece);
    StagingPool::Chunk* chunk = waiting_.empty() ? pool_->take(piece.own_bytes) : nullptr;
    chunk ? begin(piece, *chunk) : waiting_.push_back(&piece);
}

void Pipeline::begin(Piece& piece, StagingPool::Chunk& chunk) {
    piece.chunk = &chunk;
    piece.local = chunk.bytes();
    piece.region = chunk.region();
    if (piece.op == Transfer::Op::kGet) return engine_.start(*piece.job->peer, piece);
    copy(piece, chunk.bytes(), piece.own_bytes, Accelerator::Direction::kToHost);
}

void Pipeline::on_transferred(Piece& piece) {
    if (piece.loan != 0) send(engine_, *piece.job->peer, {Message::Kind::kReturn, piece.loan});
    if (piece.failed || !piece.chunk || piece.op == Transfer::Op::kPut) return retire(piece);
    copy(piece, piece.own_bytes, piece.chunk->bytes(), Accelerator::Direction::kToGpu);
}

void Pipeline::copy(Piece& piece, void* to, const void* from, Accelerator::Direction direction) {
    piece.copy = accelerator_->start_copy(to, from, piece.size, direction);
    copying_.push_back(&piece);
    counters_.gpu_staged_bytes += piece.size;
}

int Pipeline::advance() {
    int ended = 0;
    for (size_t index = 0; index < copying_.size();) {
        Piece& piece = *copying_[index];
        if (piece.copy && !accelerator_->finished(piece.copy)) {
            ++index;
            continue;
        }
        copying_.erase(copying_.begin() + static_cast<ptrdiff_t>(index));
        piece.op == Transfer::Op::kPut ? engine_.start(*piece.job->peer, piece) : retire(piece);
        ++ended;
    }
    return ended;
}

void Pipeline::retire(Piece& piece) {
    Job& job = *piece.job;
    StagingPool::Chunk* chunk = piece.chunk;
    job.transfer->failed = job.transfer->failed || piece.failed;
    --job.pieces;
    pieces_.erase(uint64_t{piece.name});
    if (chunk && waiting_.empty()) {
        pool_->give_back(chunk);
    } else if (chunk) {
        begin(*waiting_.front(), *chunk);
        waiting_.pop_front();
    }
    issue(job);
}

}  // namespace openib::gpu
