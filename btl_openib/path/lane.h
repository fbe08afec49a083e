// The pieces of one peer's transfers that are on one link: posted in order, and finished when the
// link proves them placed.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "btl_openib/link/rails.h"
#include "btl_openib/path/transfer.h"
#include "btl_openib/path/transfer_context.h"

namespace openib {

struct Piece {
    // Starts the transfer's count.
    static Piece all_of(Transfer& transfer) {
        transfer.failed = false;
        transfer.unfinished = transfer.size;
        return {&transfer, 0, transfer.size};
    }
    // Takes up to `most` bytes off its start.
    Piece cut(size_t most) {
        const Piece first{transfer, offset, std::min(size, most)};
        offset += first.size;
        size -= first.size;
        return first;
    }
    // Takes its bytes off the transfer's count. True if they were the last.
    bool count(bool failed) const {
        transfer->failed = transfer->failed || failed;
        return (transfer->unfinished -= size) == 0;
    }
    void account(bool failed, Mailbox& mailbox) const {
        if (count(failed)) finish(*transfer, transfer->failed, mailbox);
    }
    std::byte* local() const { return static_cast<std::byte*>(transfer->local) + offset; }

    Transfer* transfer;
    size_t offset;
    size_t size;
    uint32_t tries = 0;   // links in a row that failed with it before carrying anything
    uint32_t number = 0;  // of its request on the link
    Buffer* bounce = nullptr;
};

class Lane {
public:
    Lane(TransferContext& context, Link& link) : context_(&context), link_(&link) {}

    Link* link() const { return link_; }
    bool blocked() const { return !waiting_.empty(); }
    bool in_flight() const { return !in_flight_.empty(); }

    void assign(const Piece& piece) { waiting_.push_back(piece); }
    // Posts the start of `rest`, and takes that off it.
    bool post(Piece& rest);
    void post_waiting();
    // One read behind the puts proves them all. Those posted meanwhile share the next.
    void confirm() {
        if (!in_flight_.empty() && link_->needs_confirming(in_flight_.back().number))
            link_->confirm();
    }
    // Gives the number of pieces that have finished.
    uint32_t collect(RailShares& shares);

    // For a link that has failed: why its pieces cannot be issued again, if they cannot.
    std::optional<std::string> beyond_recovery() const;
    // Gives back all that may be issued again. An atomic in flight fails.
    std::deque<Piece> withdraw();
    // What the request with this number was, for a message.
    std::string describe(uint32_t number) const;

private:
    bool post_request(const Piece& piece, Segment local);
    size_t& port_load() const { return context_->bytes_in_flight[link_->path().local_port]; }

    TransferContext* context_;
    Link* link_;
    std::deque<Piece> waiting_;
    std::deque<Piece> in_flight_;
    bool has_carried_ = false;
};

}  // namespace openib
