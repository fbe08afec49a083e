#include "btl_openib/path/detours.h"

namespace openib {
namespace {

constexpr size_t kLargestDetourPiece = size_t{64} << 10;
constexpr size_t kMostDetourPiecesAsked = 16;

}  // namespace

// The bytes of a put follow its request, and those of a get its answer. Answers come in order. An
// empty message is our own: it says that transfers have been diverted.
struct Detours::Message {
    enum class Kind : uint32_t { kPut, kGet, kAnswer, kRefusal };

    Kind kind;
    uint32_t on_gpu = 0;
    uint64_t address = 0;
    uint64_t size = 0;
    KeyPerDevice keys{};
};

Detours::Detours(Worker& worker) : worker_(worker) {
    const auto deliver = [](void* self, Peer& peer, uint8_t /*tag*/, ByteView bytes) {
        static_cast<Detours*>(self)->on_message(peer, bytes);
    };
    worker.add_layer({kDetourTag, kDetourTag, this, deliver});
}

void Detours::on_message(Peer& peer, ByteView bytes) {
    using Kind = Message::Kind;
    const auto message = read_plain<Message>(bytes);
    const Kind kind = message ? message->kind : Kind::kRefusal;
    const ByteView data = bytes.subspan(std::min(bytes.size(), sizeof(Message)));
    if (kind == Kind::kPut || kind == Kind::kGet) {
        if (!serve(peer, *message, data)) send(peer, {Kind::kRefusal}, nullptr, 0, false);
    } else if (bytes.empty() || (kind == Kind::kAnswer && on_answer(peer, data))) {
        while (ask_for_next(peer)) continue;
    } else {
        const std::lock_guard hold(worker_.lock());
        if (Channel& channel = ChannelTable::of(peer); channel.open())
            channel.report(event::Broken{
                "The peer refused a put or get. Another connection would fail in the same way"});
    }
    worker_.wake_behind_messages(peer);
}

// The keys must allow what they would have allowed through an adapter.
bool Detours::serve(Peer& peer, const Message& request, ByteView data) {
    const bool put = request.kind == Message::Kind::kPut;
    if (request.size > kLargestDetourPiece || data.size() != (put ? request.size : 0) ||
        !worker_.domain().process.registrar.grants(request.keys, request.address, request.size,
                                                   put ? kRemoteWrite : kRemoteRead))
        return false;
    auto* place = reinterpret_cast<void*>(request.address);
    const bool on_gpu = request.on_gpu != 0;
    if (put) copy(place, data.data(), data.size(), on_gpu);
    send(peer, {Message::Kind::kAnswer}, place, put ? 0 : request.size, on_gpu);
    return true;
}

// The peer's transfers are not failed during a background call, so the piece outlasts the copy.
bool Detours::on_answer(Peer& peer, ByteView data) {
    const std::lock_guard hold(worker_.lock());
    TransferQueue* transfers = ChannelTable::of(peer).transfers();
    const Piece* piece = transfers ? transfers->oldest_asked() : nullptr;
    if (!piece) return false;
    const Transfer& transfer = *piece->transfer;
    if (data.size() != (transfer.op == Transfer::Op::kGet ? piece->size : 0)) return false;
    std::byte* place = static_cast<std::byte*>(transfer.local) + piece->offset;
    worker_.lock().without([&] { copy(place, data.data(), data.size(), transfer.is_on_gpu()); });
    transfers->finish_oldest_asked();
    return true;
}

bool Detours::ask_for_next(Peer& peer) {
    std::unique_lock hold(worker_.lock());
    const Channel& channel = ChannelTable::of(peer);
    const auto piece =
        channel.open() && channel.transfers()
            ? channel.transfers()->ask_for_diverted(kLargestDetourPiece, kMostDetourPiecesAsked)
            : std::nullopt;
    if (!piece) return false;
    hold.unlock();
    const Transfer& transfer = *piece->transfer;
    const bool put = transfer.op == Transfer::Op::kPut;
    send(peer,
         {put ? Message::Kind::kPut : Message::Kind::kGet, transfer.key.on_gpu,
          transfer.remote_address + piece->offset, piece->size, transfer.key.keys},
         static_cast<const std::byte*>(transfer.local) + piece->offset, put ? piece->size : 0,
         transfer.is_on_gpu());
    return true;
}

void Detours::send(Peer& peer, const Message& message, const void* data, size_t size, bool on_gpu) {
    Buffer* buffer = worker_.allocate(peer, sizeof message + size);
    copy_bytes(bytes_of(message), payload_of(*buffer));
    copy(payload_of(*buffer) + sizeof message, data, size, on_gpu);
    worker_.send(peer, buffer, kDetourTag, sizeof message + size, nullptr);
}

void Detours::copy(void* to, const void* from, size_t size, bool on_gpu) const {
    const auto& copy_with_gpu = worker_.domain().process.host.copy_with_gpu;
    if (size == 0) return;
    if (on_gpu && copy_with_gpu) return copy_with_gpu(to, from, size);
    std::memcpy(to, from, size);
}

}  // namespace openib
