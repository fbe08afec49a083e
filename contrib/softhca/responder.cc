#include "contrib/softhca/responder.h"

#include <netinet/ip.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>

#include "contrib/softhca/queues.h"

namespace softhca {
namespace {

constexpr Reply kNoAnswer{IBV_WC_RETRY_EXC_ERR};
constexpr uint32_t kGrhBytes = sizeof(ibv_grh);

iovec piece_at(uint64_t address, size_t length) {
    return {reinterpret_cast<void*>(address), length};  // NOLINT(performance-no-int-to-ptr)
}

// Returns 0 or an errno value. The bare system call keeps the bytes out of the sanitizers' sight,
// as DMA is.
int move_bytes(long call, pid_t pid, const Pieces& local, const Pieces& remote, uint64_t length) {
    if (length == 0) return 0;
    const long moved =
        syscall(call, pid, local.data(), local.size(), remote.data(), remote.size(), 0UL);
    if (moved < 0) return errno;
    if (static_cast<uint64_t>(moved) == length) return 0;
    // The kernel stops at a bad page, and also just short of 2 GiB.
    const Extent rest{static_cast<uint64_t>(moved), length};
    return moved == 0
               ? EFAULT
               : move_bytes(call, pid, slice(local, rest), slice(remote, rest), length - moved);
}

// The same in increasing order. One copy by the kernel promises none, but it copies each piece
// by itself, and x86 keeps the order of those. So each word of the destination is a piece.
int move_in_order(long call, pid_t pid, const Pieces& local, const Pieces& remote,
                  uint64_t length) {
    if (length == 0) return 0;
    const auto start =
        reinterpret_cast<uintptr_t>((call == SYS_process_vm_readv ? local : remote)[0].iov_base);
    Pieces words;
    Extent batch;
    for (const iovec& piece : local) {
        for (size_t at = 0; at < piece.iov_len;) {
            const size_t size = std::min<size_t>(8 - (start + batch.end) % 8, piece.iov_len - at);
            words.push_back({static_cast<char*>(piece.iov_base) + at, size});
            at += size;
            batch.end += size;
            if (words.size() < IOV_MAX && batch.end < length) continue;
            const int error =
                move_bytes(call, pid, words, slice(remote, batch), batch.end - batch.begin);
            if (error != 0) return error;
            words.clear();
            batch.begin = batch.end;
        }
    }
    return 0;
}

ibv_grh route_header(const Gid& source, const Message& message) {
    const ibv_global_route& route = message.address.grh;
    ibv_grh header{};
    if (source.type == IBV_GID_TYPE_ROCE_V2 && is_ipv4(source.value)) {
        // An IPv4 header takes the last 20 of the 40 bytes.
        iphdr ip{};
        ip.version = 4;
        ip.ihl = 5;
        ip.tos = route.traffic_class;
        ip.ttl = route.hop_limit;
        ip.protocol = IPPROTO_UDP;
        std::memcpy(&ip.saddr, source.value.raw + 12, 4);
        std::memcpy(&ip.daddr, route.dgid.raw + 12, 4);
        std::memcpy(reinterpret_cast<char*>(&header) + kGrhBytes - sizeof ip, &ip, sizeof ip);
        return header;
    }
    header.version_tclass_flow = htobe32(6U << 28U | route.traffic_class << 20U | route.flow_label);
    header.paylen = htobe16(message.length);
    header.next_hdr = source.type == IBV_GID_TYPE_ROCE_V2 ? IPPROTO_UDP : 0x1b;
    header.hop_limit = route.hop_limit;
    header.sgid = source.value;
    header.dgid = route.dgid;
    return header;
}

class Responder {
public:
    Responder(Fabric& fabric, const Visit& target, const Port& source, const Message& message,
              const Pieces& local)
        : fabric_(fabric),
          node_(*target.node),
          qp_(*target.qp),
          source_(source),
          message_(message),
          local_(local) {}

    Reply run() {
        if (message_.part == Part::kLatePacket) return is_connected() ? write() : kNoAnswer;
        if (!arrives()) return kNoAnswer;
        if (message_.type == IBV_QPT_UD) return receive();
        if (message_.part == Part::kAhead) return write_ahead();
        const Reply reply = message_.fetches()    ? fetch()
                            : message_.is_write() ? write()
                                                  : receive();
        if (reply.status == IBV_WC_SUCCESS && message_.part != Part::kAroundGap) {
            qp_.expected_psn = message_.next_psn();
            qp_.must_listen_first = false;
        }
        return reply;
    }

private:
    [[nodiscard]] bool is_connected() const {
        const ibv_qp_state state = qp_.state;
        return qp_.type == message_.type && (state == IBV_QPS_RTR || state == IBV_QPS_RTS) &&
               qp_.attr.port_num != 0 &&
               (qp_.type == IBV_QPT_UD || qp_.attr.dest_qp_num == message_.source_qp);
    }

    bool arrives() {
        if (!is_connected()) return false;
        const Port& port = node_.port(qp_.attr.port_num);
        const uint32_t packet = std::min(message_.length, mtu_bytes(message_.mtu));
        if (!reaches(source_, message_.address, port) ||
            !pkeys_match(message_.pkey, port.pkey(qp_.attr.pkey_index)) ||
            packet > mtu_bytes(std::min(port.attr.active_mtu, source_.attr.active_mtu))) {
            return false;
        }
        // With no bytes to move, nothing else would notice that the target has just died.
        if (message_.length == 0 && node_.process != process_mark() && !Bell::exists(node_.bell)) {
            return false;
        }
        if (message_.type == IBV_QPT_UD) return message_.qkey == qp_.attr.qkey;
        return qp_.ece_options == message_.ece_options && qp_.expected_psn == message_.psn &&
               reaches(port, qp_.attr.ah_attr, source_) &&
               (qp_.attr.path_mtu == message_.mtu ||
                message_.length <= mtu_bytes(std::min(qp_.attr.path_mtu, message_.mtu)));
    }

    Reply refuse(ibv_wc_status status) {
        fail_qp(node_, qp_,
                status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
        return {status};
    }

    Reply after_failed_move(int error) {
        if (error == ESRCH) return kNoAnswer;
        warn(error == EFAULT ? "a request touched registered memory that is no longer accessible"
                             : "process_vm_writev is refused; allow ptrace between the processes");
        return refuse(IBV_WC_REM_ACCESS_ERR);
    }

    [[nodiscard]] bool has_receive() const { return qp_.receives->head != qp_.receives->tail; }

    // An adapter would read the doorbell record only now, and so miss no receive.
    [[nodiscard]] bool receive_is_coming() const {
        const ReceiveQueue& queue = *qp_.receives;
        if (queue.doorbell_record == 0) return false;
        const uint16_t fetched = queue.fetched;
        uint32_t record = 0;
        return move_bytes(SYS_process_vm_readv, node_.pid, {{&record, 4}},
                          {piece_at(queue.doorbell_record, 4)}, 4) == 0 &&
               (static_cast<uint16_t>(be32toh(record)) != fetched || has_receive());
    }

    Reply not_ready() {
        if (receive_is_coming()) return {.status = IBV_WC_RETRY_EXC_ERR, .early = true};
        if (message_.type == IBV_QPT_UD) return kNoAnswer;
        if (source_.transport == Transport::kIwarp) return refuse(IBV_WC_REM_OP_ERR);
        return {IBV_WC_RNR_RETRY_EXC_ERR, qp_.attr.min_rnr_timer};
    }

    [[nodiscard]] std::optional<Pieces> remote_range(uint32_t access) const {
        if ((qp_.attr.qp_access_flags & access) == 0) return std::nullopt;
        if (message_.length == 0) return Pieces{};
        const ibv_sge range{message_.remote_address, message_.length,
                            message_.remote_key ^ kRemoteKeyBit};
        const std::optional<uint64_t> address = translate(node_, qp_.domain, range, access);
        if (!address) return std::nullopt;
        return Pieces{piece_at(*address, message_.length)};
    }

    [[nodiscard]] bool is_relaxed_write() const {
        return message_.is_write() && message_.length != 0 &&
               node_.regions.get()[message_.remote_key % kMaxRegions].is_relaxed();
    }

    [[nodiscard]] int place(const Pieces& remote, Extent extent) const {
        const auto move =
            node_.has_promised_order && !is_relaxed_write() ? move_in_order : move_bytes;
        return move(SYS_process_vm_writev, node_.pid, slice(local_, extent), slice(remote, extent),
                    extent.end - extent.begin);
    }

    [[nodiscard]] int place(const Pieces& remote) const {
        const uint64_t length = message_.length;
        Extent gap = message_.gap;
        const bool in_order = node_.in_order && !is_relaxed_write();
        if (in_order && message_.part != Part::kAroundLatePacket) gap.end = length;
        if (message_.part == Part::kNothing) return 0;
        if (message_.part == Part::kGap) return place(remote, gap);
        if (message_.part == Part::kWhole || message_.part == Part::kLatePacket) {
            if (!in_order || length < 2) {
                return move_bytes(SYS_process_vm_writev, node_.pid, local_, remote, length);
            }
            // One copy by the kernel promises no order, so the last byte goes by itself.
            const int error = place(remote, {0, length - 1});
            return error != 0 ? error : place(remote, {length - 1, length});
        }
        const int error = place(remote, {gap.end, length});
        return error != 0 ? error : place(remote, {0, gap.begin});
    }

    Reply write() {
        const std::optional<Pieces> remote = remote_range(IBV_ACCESS_REMOTE_WRITE);
        if (!remote) return refuse(IBV_WC_REM_ACCESS_ERR);
        if (message_.has_immediate() && !has_receive()) return not_ready();
        if (const int error = place(*remote); error != 0) return after_failed_move(error);
        if (message_.has_immediate()) announce(IBV_WC_RECV_RDMA_WITH_IMM);
        return {.relaxed = is_relaxed_write()};
    }

    // Whatever is wrong with the request shows when its turn comes.
    Reply write_ahead() {
        const std::optional<Pieces> remote = remote_range(IBV_ACCESS_REMOTE_WRITE);
        const bool placed =
            remote && is_relaxed_write() && place(*remote, {0, message_.length}) == 0;
        return placed ? Reply{} : kNoAnswer;
    }

    Reply fetch() {
        const bool atomic = message_.is_atomic();
        if (qp_.attr.max_dest_rd_atomic == 0 ||
            (atomic && (!node_.atomics_work || message_.remote_address % 8 != 0))) {
            return refuse(IBV_WC_REM_INV_REQ_ERR);
        }
        const std::optional<Pieces> remote =
            remote_range(atomic ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ);
        if (!remote) return refuse(IBV_WC_REM_ACCESS_ERR);
        const auto move = message_.read_in_order ? move_in_order : move_bytes;
        const int error =
            atomic ? update(*remote)
                   : move(SYS_process_vm_readv, node_.pid, local_, *remote, message_.length);
        if (error != 0) return after_failed_move(error);
        return {.way_back = node_.port(qp_.attr.port_num).latency};
    }

    int update(const Pieces& remote) {
        const std::lock_guard guard(fabric_.atomics_lock(node_));
        uint64_t old = 0;
        int error = move_bytes(SYS_process_vm_readv, node_.pid, {{&old, 8}}, remote, 8);
        const bool adds = message_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        uint64_t next = adds ? old + message_.compare_or_add : message_.swap;
        if (error == 0 && next != old && (adds || old == message_.compare_or_add)) {
            error = move_bytes(SYS_process_vm_writev, node_.pid, {{&next, 8}}, remote, 8);
        }
        return error != 0 ? error
                          : move_bytes(SYS_process_vm_readv, getpid(), local_, {{&old, 8}}, 8);
    }

    Reply spoil_receive(ibv_wc_status here, ibv_wc_status at_sender) {
        ibv_wc wc{};
        wc.status = here;
        fail_qp(node_, qp_, std::nullopt, [&] { complete_receive(node_, qp_, wc, false); });
        return {at_sender};
    }

    [[nodiscard]] bool is_small_send() const {
        return !message_.is_write() && message_.length != 0 &&
               message_.length <= qp_.small_message_bytes;
    }

    Reply receive() {
        if (!has_receive()) return not_ready();
        Receive& receive = qp_.receives->at(qp_.receives->head);
        const uint64_t header = message_.type == IBV_QPT_UD ? kGrhBytes : 0;
        const uint64_t needed = header + message_.length;
        Pieces remote;
        uint64_t room = 0;
        for (uint64_t i = 0; i < receive.entry_count && room < needed; ++i) {
            const ibv_sge& entry = receive.entries()[i];
            if (entry.length == 0) continue;
            const std::optional<uint64_t> address =
                translate(node_, qp_.receives->domain, entry, IBV_ACCESS_LOCAL_WRITE);
            if (!address) return spoil_receive(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
            remote.push_back(piece_at(*address, std::min<uint64_t>(entry.length, needed - room)));
            room += entry.length;
        }
        if (room < needed) return spoil_receive(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
        if (is_small_send()) {
            const uint64_t slot = receive.id & qp_.receives->mask;
            remote = {piece_at(qp_.receives->small_messages + slot * kSmallMessageSlot, needed)};
        }
        const int error = header == 0 ? place(remote) : place_datagram(remote);
        if (error != 0) return after_failed_move(error);
        announce(IBV_WC_RECV);
        return {};
    }

    [[nodiscard]] int place_datagram(const Pieces& remote) const {
        ibv_grh header{};
        const Gid* gid = source_.gid(message_.address.grh.sgid_index);
        if (message_.address.is_global != 0 && gid != nullptr)
            header = route_header(*gid, message_);
        Pieces all{{&header, kGrhBytes}};
        all.insert(all.end(), local_.begin(), local_.end());
        return move_bytes(SYS_process_vm_writev, node_.pid, all, remote,
                          kGrhBytes + message_.length);
    }

    [[nodiscard]] unsigned flags_for_model() const {
        unsigned flags =
            (message_.solicited ? kWcSolicited : 0) | (is_small_send() ? kWcInSmallSlot : 0);
        const Gid* gid = source_.gid(message_.address.grh.sgid_index);
        if (gid != nullptr && gid->type == IBV_GID_TYPE_ROCE_V2) {
            flags |= is_ipv4(gid->value) ? kWcOverIpv4 : kWcOverIpv6;
        }
        return flags;
    }

    void announce(ibv_wc_opcode opcode) {
        if (message_.part == Part::kAroundGap) return;
        ibv_wc wc{};
        wc.opcode = opcode;
        wc.byte_len = message_.length;
        if (qp_.receives->doorbell_record != 0) wc.wc_flags = flags_for_model();
        if (message_.has_immediate()) {
            wc.wc_flags |= IBV_WC_WITH_IMM;
            wc.imm_data = message_.immediate;
        }
        if (message_.type == IBV_QPT_UD) {
            wc.byte_len += kGrhBytes;
            wc.src_qp = message_.source_qp;
            wc.slid = source_.attr.lid | message_.address.src_path_bits;
            wc.sl = message_.address.sl;
            wc.dlid_path_bits =
                message_.address.dlid & ((1U << node_.port(qp_.attr.port_num).attr.lmc) - 1);
            if (message_.address.is_global != 0) wc.wc_flags |= IBV_WC_GRH;
        }
        complete_receive(node_, qp_, wc, message_.solicited);
    }

    Fabric& fabric_;
    Node& node_;
    SharedQp& qp_;
    const Port& source_;
    const Message& message_;
    const Pieces& local_;
};

}  // namespace

uint32_t Message::next_psn() const {
    const uint32_t packets = length == 0 ? 1 : (length - 1) / mtu_bytes(mtu) + 1;
    return (psn + packets) & 0xffffffU;
}

Reply deliver(Fabric& fabric, const Port& source, const Message& message, const Pieces& local) {
    const Visit target = fabric.visit_qp(message.target_qp);
    return target ? Responder(fabric, target, source, message, local).run() : kNoAnswer;
}

Pieces slice(const Pieces& pieces, Extent extent) {
    Pieces result;
    uint64_t start = 0;
    for (const iovec& piece : pieces) {
        const uint64_t begin = std::max(start, extent.begin);
        const uint64_t end = std::min(start + piece.iov_len, extent.end);
        if (begin < end) {
            result.push_back({static_cast<char*>(piece.iov_base) + (begin - start), end - begin});
        }
        start += piece.iov_len;
    }
    return result;
}

bool gather(const Pieces& pieces, std::vector<char>& bytes) {
    size_t length = 0;
    for (const iovec& piece : pieces) length += piece.iov_len;
    bytes.resize(length);
    return move_bytes(SYS_process_vm_readv, getpid(), {{bytes.data(), length}}, pieces, length) ==
           0;
}

}  // namespace softhca
