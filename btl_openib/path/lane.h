// One peer's transfers on one link. Each request is logged from when it is posted until the link
// proves it placed, so that it can be issued again if the link fails.
#pragma once

#include <optional>
#include <string>

#include "btl_openib/link/rails.h"
#include "btl_openib/path/fifo.h"
#include "btl_openib/path/send_resources.h"
#include "btl_openib/path/short_transfers.h"

namespace openib {

class Lane {
public:
    Lane(SendResources& resources, Link& link)
        : resources_(&resources),
          link_(&link),
          rail_bytes_(&resources.counters.rail_bytes(link.path().local_port)) {}

    Link* link() const { return link_; }
    bool blocked() const { return !waiting_.empty(); }
    bool in_flight() const { return !log_.empty(); }

    void assign(const Piece& piece) { waiting_.push() = piece; }
    // Posts the start of `rest`, and takes that off it.
    bool post(Piece& rest);
    void post_waiting();
    // Does nothing if it gives false.
    bool post_short(ShortTransfers& shorts, Transfer::Op op, void* local, uint32_t size,
                    uint64_t remote_address);
    // One read behind the puts proves them all. Those posted meanwhile share the next.
    void confirm() {
        if (in_flight() && link_->needs_confirming(log_.back().number)) link_->confirm();
    }
    // For a caller that waits: it does not let an earlier read finish first.
    void confirm_now() {
        if (ends_with_unproven_put()) link_->has_room() ? void(link_->confirm()) : confirm();
    }
    bool carries(const ShortTransfers& shorts) const { return shorts.link_ == link_; }
    // Gives the number of requests that have finished.
    uint32_t collect(RailShares& shares);

    // For a link that has failed: why its requests cannot be issued again, if they cannot.
    std::optional<std::string> beyond_recovery() const;
    // Gives back all that may be issued again. An atomic in flight fails.
    std::vector<Piece> withdraw();
    // What the request with this number was, for a message.
    std::string describe(uint32_t number) const;

private:
    // Short puts that nobody waits for get their read when the log is half this long.
    static constexpr size_t kLongestLog = 256;
    // The completions of long puts show the watchdog that the link is alive.
    static constexpr size_t kSignalledPut = size_t{64} << 10;

    struct Request {
        Transfer::Op op;
        uint32_t number;  // on the link
        void* local;
        uint64_t remote_address;
        Buffer* bounce;
        Piece piece;  // a short put or get has only a size here
        ShortTransfers* shorts;
        std::array<std::byte, ShortTransfers::kLargest> bytes;  // of a short put
    };
    struct Reissued;

    bool ends_with_unproven_put() const {
        return in_flight() && !link_->has_read_behind(log_.back().number);
    }
    Request* post_and_log(Transfer::Op op, const Piece& piece, void* local, uint32_t local_key,
                          RemoteAddress remote);
    bool post_request(Transfer::Op op, const Transfer* transfer, Segment local,
                      RemoteAddress remote);
    static Piece as_transfer(const Request& request);
    size_t& port_load() const {
        return resources_->rails.bytes_in_flight[link_->path().local_port];
    }

    SendResources* resources_;
    Link* link_;
    uint64_t* rail_bytes_;
    Fifo<Piece> waiting_;
    Fifo<Request> log_;
    bool has_carried_ = false;
};

[[gnu::always_inline]] inline bool Lane::post_request(Transfer::Op op, const Transfer* transfer,
                                                      Segment local, RemoteAddress remote) {
    switch (op) {
        case Transfer::Op::kPut:
            if (transfer && transfer->is_on_gpu()) [[unlikely]]
                return link_->write_by_key(local, remote, local.size >= kSignalledPut);
            return link_->write(local, remote, local.size >= kSignalledPut);
        case Transfer::Op::kGet:
            // Its completion also finishes the puts ahead of it.
            if (in_flight() && log_.back().op == Transfer::Op::kPut)
                return link_->read_in_order(local, remote);
            return link_->read(local, remote);
        case Transfer::Op::kFetchAdd:
            return link_->fetch_add(local, remote, transfer->operand);
        default:
            return link_->compare_swap(local, remote, transfer->compare, transfer->operand);
    }
}

// Without `local_key`, the bytes go inline or through a buffer of the send pools.
[[gnu::always_inline]] inline Lane::Request* Lane::post_and_log(Transfer::Op op, const Piece& piece,
                                                                void* local, uint32_t local_key,
                                                                RemoteAddress remote) {
    const bool put = op == Transfer::Op::kPut;
    Segment segment{local, static_cast<uint32_t>(piece.size), local_key};
    Buffer* bounce = nullptr;
    if (local_key == kNoKey && !(put && link_->fits_inline(piece.size))) {
        bounce = resources_->pools.take(piece.size);
        if (!bounce) return nullptr;
        if (put) copy_long(bounce->data, local, piece.size);
        segment = {bounce->data, segment.size, (*bounce->local_keys)[link_->device()]};
    }
    if (!post_request(op, piece.transfer, segment, remote)) [[unlikely]] {
        if (bounce) release(bounce);
        return nullptr;
    }
    if (op <= Transfer::Op::kGet) *rail_bytes_ += piece.size;
    Request& request = log_.push();
    request.op = op;
    request.number = link_->last_request();
    request.local = local;
    request.remote_address = remote.address;
    request.bounce = bounce;
    request.piece = piece;
    return &request;
}

[[gnu::always_inline]] inline bool Lane::post_short(ShortTransfers& shorts, Transfer::Op op,
                                                    void* local, uint32_t size,
                                                    uint64_t remote_address) {
    const uint32_t key = shorts.key_.keys[link_->remote().device];
    if (!link_->takes_more_data() || key == kNoKey || (shorts.link_ != link_ && !shorts.idle()))
        [[unlikely]]
        return false;
    if (log_.size() >= kLongestLog / 2) [[unlikely]] {
        confirm();
        if (log_.size() >= kLongestLog || !link_->has_room()) return false;
    }
    Request* request = post_and_log(op, {nullptr, 0, size}, local, kNoKey, {remote_address, key});
    if (!request) [[unlikely]]
        return false;
    if (op == Transfer::Op::kPut) copy_short(request->bytes.data(), local, size);
    request->shorts = &shorts;
    shorts.link_ = link_;
    ++shorts.started_;
    return true;
}

}  // namespace openib
