#include "btl_openib/link/datagram_port.h"

#include <cstring>

#include "btl_openib/base/bytes.h"

namespace openib {
namespace {

constexpr uint32_t kSmallestDatagram = 256;
constexpr uint32_t kMostWaiting = 1024;  // for each destination

uint32_t fitted(uint32_t wanted, const DeviceLimits& limits) {
    return std::max(std::min({wanted, limits.max_qp_depth, limits.max_cq_depth / 4}), 1U);
}

QpHandle create_datagram_queue_pair(Domain& domain, const Driver& driver,
                                    const CompletionQueue& completions, uint32_t sends,
                                    uint32_t receives, uint32_t max_inline) {
    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = completions.handle();
    creation.qp_type = IBV_QPT_UD;
    creation.cap = {sends, receives, 1, 1, max_inline};
    return QpHandle(create_queue(domain.cache, Resource::kQueuePair, "ibv_create_qp",
                                 [&] { return driver.create_qp(creation); }));
}

uint16_t first_pkey_index(const Port& port) {
    return port.pkey_indices.empty() ? 0 : port.pkey_indices.front();
}

}  // namespace

DatagramPort::DatagramPort(Domain& domain, Adapter& adapter, const Port& port, const Port& fresh,
                           Log& log)
    : domain_(domain),
      adapter_(adapter),
      port_(port),
      number_(port.number),
      sends_(fitted(domain.budget.datagram_sends, adapter.device.limits)),
      receives_(fitted(domain.budget.datagram_receives, adapter.device.limits)),
      stride_(sizeof(ibv_grh) + std::max(domain.budget.datagram_size, kSmallestDatagram)),
      max_inline_(domain.budget.inline_datagrams ? adapter.device.limits.max_datagram_inline : 0),
      pkey_index_(first_pkey_index(fresh)),
      lent_(receives_),
      slab_(domain.cache, size_t{sends_ + receives_} * stride_, kLocalWrite),
      addresses_(domain, adapter, *this, log),
      charge_(domain.counters, send_queue_bytes(sends_, max_inline_) / (max_inline_ == 0 ? 2 : 1) +
                                   receive_queue_bytes(receives_)),
      completions_(adapter.claim(sends_ + receives_)),
      queues_(adapter.driver,
              create_datagram_queue_pair(domain, adapter.driver, completions_, sends_, receives_,
                                         max_inline_),
              completions_, nullptr),
      queue_(queues_, max_inline_) {
    set_epoch(0);
    configure(pkey_index_, false);
}

// Going through RESET keeps the queue pair's number, which is on our card.
void DatagramPort::configure(uint16_t pkey_index, bool reset) {
    ibv_qp_attr attributes{};
    const auto move_to = [&](ibv_qp_state state, int fields) {
        attributes.qp_state = state;
        succeeded(ibv_modify_qp(queues_.qp(), &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
    };
    if (reset) queues_.reset();
    attributes.port_num = number_;
    attributes.pkey_index = pkey_index;
    attributes.qkey = kQueueKey;
    move_to(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);
    move_to(IBV_QPS_RTR, 0);
    move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

void DatagramPort::start() {
    running_ = true;
    queue_.on_reset();
    signal_at_ = posted_ + signal_interval();
    for (uint32_t slot = 0; slot < receives_; ++slot) {
        if (!lent_[slot]) repost(slot);
    }
}

void DatagramPort::on_port_changed() {
    if (!running_ || (port_.active && first_pkey_index(port_) != pkey_index_)) return restart();
    forget_addresses();
    if (!port_.active || shut_down_) return;
    domain_.control.offload({CallQueue::Kind::kCommands, port_.index}, [this] {
        ibv_qp_attr attributes{};
        ibv_qp_init_attr creation{};
        if (ibv_query_qp(queues_.qp(), &attributes, IBV_QP_STATE, &creation) == 0 &&
            attributes.qp_state == IBV_QPS_RTS)
            return;
        const std::lock_guard hold(domain_.lock);
        restart();
    });
}

void DatagramPort::forget_addresses() {
    backlog_.clear();
    addresses_.forget_all();
}

void DatagramPort::restart() {
    running_ = false;
    restart_again_ = restarting_;
    if (restarting_ || shut_down_ || !port_.active || adapter_.dead) return;
    restarting_ = true;
    set_epoch((id_bits_ >> 8) + 1);
    signalled_ = completed_ = posted_;
    pkey_index_ = first_pkey_index(port_);
    forget_addresses();
    const auto call = [this, pkey_index = pkey_index_] {
        bool works = true;
        try {
            configure(pkey_index, true);
        } catch (const std::system_error&) {
            works = false;
        }
        const std::lock_guard hold(domain_.lock);
        restarting_ = false;
        restarted_at_ = Clock::now();
        if (restart_again_) {
            restart();
        } else if (works) {
            start();
        }
    };
    domain_.control.offload({CallQueue::Kind::kCommands, port_.index}, call);
}

Destination& DatagramPort::destination(Path path) {
    path.remote_datagram_qpn = path.remote_listening_port = 0;
    path.carrier = CarrierKind::kDatagram;
    return addresses_.destination(*this, path);
}

void DatagramPort::send(Destination& to, uint32_t qpn, ByteView header, ByteView rest, bool quiet) {
    can_post(to) ? post(to.address_, qpn, header, rest, quiet) : send_later(to, qpn, header, rest);
}

void DatagramPort::send_later(Destination& to, uint32_t qpn, ByteView header, ByteView rest) {
    if (!running_) {
        if (!restarting_ && Clock::now() - restarted_at_ > domain_.timeouts.ping) restart();
        return;
    }
    if (!port_.active) return;
    const bool has_handle = to.address_.handle != nullptr;
    if (!has_handle) addresses_.resolve(to);
    if ((!has_handle && !to.resolving_) || to.waiting_count_ == kMostWaiting) return;
    Buffer* datagram = allocate_heap_buffer(header.size() + rest.size());
    copy_bytes(rest, copy_bytes(header, datagram->data));
    datagram->size = header.size() + rest.size();
    datagram->qpn = qpn;
    to.waiting_.push(datagram);
    if (to.waiting_count_++ == 0 && has_handle) join_backlog(to);
}

void DatagramPort::post(AddressEntry& to, uint32_t qpn, ByteView header, ByteView rest,
                        bool quiet) {
    std::byte* slot = slot_address(next_slot_);
    const uint32_t size = copy_bytes(rest, copy_bytes(header, slot)) - slot;
    post_with(to, qpn, quiet, [&](const DatagramTarget& target, RequestTag tag) {
        const int code = queue_.send_datagram({slot, size, key_}, target, tag);
        if (code == 0 && ++next_slot_ == sends_) next_slot_ = 0;
        return code;
    });
}

void DatagramPort::on_refused_post(int code) {
    if (error_of(code) == EACCES) {
        domain_.verbs_are_forbidden = true;
    } else if (error_of(code) != ENOMEM) {
        restart();
    }
}

// The receiver drops a datagram that is too short for a header.
void DatagramPort::hasten_completion(AddressEntry& address) {
    domain_.work.rouse();
    if (reached(signalled_, address.last_send) || full()) return;
    signal_at_ = posted_ + 1;
    post(address, address.some_qpn, bytes_of(uint8_t{}), {});
}

void DatagramPort::on_resolved(Destination& destination) {
    destination.address_.last_send = completed_;
    if (destination.waiting_.empty()) return;
    destination.address_.some_qpn = destination.waiting_.front()->qpn;
    join_backlog(destination);
    send_backlog();
}

// The completion that frees a slot raises no event, so the progress thread must poll for it.
void DatagramPort::join_backlog(Destination& destination) {
    backlog_.push_back(&destination);
    domain_.work.rouse();
}

void DatagramPort::send_backlog() {
    while (running_ && !backlog_.empty() && !full()) {
        Destination& to = *backlog_.front();
        backlog_.pop_front();
        Buffer* datagram = to.waiting_.pop();
        if (--to.waiting_count_ != 0) backlog_.push_back(&to);
        post(to.address_, datagram->qpn, {datagram->data, datagram->size}, {});
        release(datagram);
    }
}

std::optional<DatagramPort::Received> DatagramPort::on_completion(const ibv_wc& completion) {
    const uint32_t number = completion.wr_id >> 32;
    if ((static_cast<uint32_t>(completion.wr_id) & ~kIsSend) != id_bits_ || !running_)
        return std::nullopt;
    if (completion.status != IBV_WC_SUCCESS) {
        restart();
    } else if (completion.wr_id & kIsSend) {
        completed_ = number;
        send_backlog();
        if (!addresses_.at_rest()) addresses_.serve();
    } else {
        lent_[number] = true;
        return Received{peek(completion), completion.src_qp, number};
    }
    return std::nullopt;
}

void DatagramPort::repost(uint32_t slot) {
    lent_[slot] = false;
    if (running_) renew(slot);
}

}  // namespace openib
