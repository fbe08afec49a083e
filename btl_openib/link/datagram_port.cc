#include "btl_openib/link/datagram_port.h"

#include <cstring>

#include "btl_openib/base/bytes.h"

namespace openib {
namespace {

constexpr uint32_t kSmallestDatagram = 256;
constexpr uint32_t kMostWaiting = 1024;  // for each destination
constexpr uint64_t kIsSend = 1 << 6;
constexpr uint32_t kEpochs = 0xffffff;

uint32_t fitted(uint32_t wanted, const DeviceLimits& limits) {
    return std::max(std::min({wanted, limits.max_qp_depth, limits.max_cq_depth / 4}), 1U);
}

QpHandle create_datagram_queue_pair(LinkContext& context, const Driver& driver,
                                    const CompletionQueue& completions, uint32_t sends,
                                    uint32_t receives) {
    ibv_qp_init_attr creation{};
    creation.send_cq = creation.recv_cq = completions.handle();
    creation.qp_type = IBV_QPT_UD;
    creation.cap = {sends, receives, 1, 1, 0};
    return QpHandle(create_queue(context.cache, Resource::kQueuePair, "ibv_create_qp",
                                 [&] { return driver.create_qp(creation); }));
}

uint16_t first_pkey_index(const Port& port) {
    return port.pkey_indices.empty() ? 0 : port.pkey_indices.front();
}

}  // namespace

Destination::~Destination() {
    while (Buffer* datagram = waiting_.pop()) release(datagram);
}

DatagramPort::DatagramPort(LinkContext& context, Adapter& adapter, const Port& port,
                           const Port& fresh)
    : context_(context),
      adapter_(adapter),
      port_(port),
      number_(port.number),
      sends_(fitted(context.budget.datagram_sends, adapter.device.limits)),
      receives_(fitted(context.budget.datagram_receives, adapter.device.limits)),
      stride_(sizeof(ibv_grh) + std::max(context.budget.datagram_size, kSmallestDatagram)),
      pkey_index_(first_pkey_index(fresh)),
      lent_(receives_),
      slab_(context.cache, size_t{sends_ + receives_} * stride_, kLocalWrite),
      charge_(context.counters, send_queue_bytes(sends_, 0) / 2 + receive_queue_bytes(receives_)),
      completions_(adapter.claim(sends_ + receives_)),
      queues_(adapter.driver,
              create_datagram_queue_pair(context, adapter.driver, completions_, sends_, receives_),
              completions_, nullptr),
      queue_(queues_, 0) {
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
    for (uint32_t slot = 0; slot < receives_; ++slot) {
        if (!lent_[slot]) repost(slot);
    }
}

void DatagramPort::on_port_changed() {
    if (!running_ || (port_.active && first_pkey_index(port_) != pkey_index_)) return restart();
    forget_addresses();
    if (!port_.active || shut_down_) return;
    context_.control.offload({CallQueue::Kind::kCommands, port_.index}, [this] {
        ibv_qp_attr attributes{};
        ibv_qp_init_attr creation{};
        if (ibv_query_qp(queues_.qp(), &attributes, IBV_QP_STATE, &creation) == 0 &&
            attributes.qp_state == IBV_QPS_RTS)
            return;
        const std::lock_guard hold(context_.lock);
        restart();
    });
}

void DatagramPort::forget_addresses() {
    ++address_epoch_;
    backlog_.clear();
    auto unused = std::make_shared<std::vector<AddressHandle>>(std::exchange(retired_, {}));
    context_.control.offload({CallQueue::Kind::kAddresses, port_.index},
                             [unused = std::move(unused)] {});
    for (auto& [path, destination] : destinations_) {
        drop_waiting(destination);
        destination.failures_ = 0;
        if (destination.handle_) retired_.push_back(std::move(destination.handle_));
    }
}

void DatagramPort::restart() {
    running_ = false;
    restart_again_ = restarting_;
    if (restarting_ || shut_down_ || !port_.active || adapter_.dead) return;
    restarting_ = true;
    epoch_ = (epoch_ + 1) & kEpochs;
    posted_ = completed_ = 0;
    pkey_index_ = first_pkey_index(port_);
    forget_addresses();
    const auto call = [this, pkey_index = pkey_index_] {
        bool works = true;
        try {
            configure(pkey_index, true);
        } catch (const std::system_error&) {
            works = false;
        }
        const std::lock_guard hold(context_.lock);
        restarting_ = false;
        restarted_at_ = Clock::now();
        if (restart_again_) {
            restart();
        } else if (works) {
            start();
        }
    };
    context_.control.offload({CallQueue::Kind::kCommands, port_.index}, call);
}

Destination& DatagramPort::destination(Path path) {
    path.remote_datagram_qpn = path.remote_listening_port = 0;
    path.carrier = CarrierKind::kDatagram;
    return destinations_.try_emplace(path, *this, path).first->second;
}

uint64_t DatagramPort::request_id(bool is_send, uint32_t number) const {
    return kDatagramRequest | uint64_t{port_.index} << 2 | (is_send ? kIsSend : 0) |
           uint64_t{epoch_} << 8 | uint64_t{number} << 32;
}

void DatagramPort::send(Destination& to, uint32_t qpn, ByteView header, ByteView rest) {
    if (!running_) [[unlikely]] {
        if (!restarting_ && Clock::now() - restarted_at_ > context_.timeouts.ping) restart();
        return;
    }
    if (!port_.active) [[unlikely]]
        return;
    if (to.handle_ && !full() && to.waiting_.empty()) [[likely]]
        return post(to, qpn, header, rest);
    if (!to.handle_) resolve(to);
    if ((!to.handle_ && !to.resolving_) || to.waiting_count_ == kMostWaiting) return;
    Buffer* datagram = allocate_heap_buffer(header.size() + rest.size());
    copy_bytes(rest, copy_bytes(header, datagram->data));
    datagram->size = header.size() + rest.size();
    datagram->request = qpn;
    to.waiting_.push(datagram);
    if (to.waiting_count_++ == 0 && to.handle_) join_backlog(to);
}

void DatagramPort::post(const Destination& to, uint32_t qpn, ByteView header, ByteView rest) {
    std::byte* slot = slot_address(next_slot_);
    std::memcpy(slot, header.data(), header.size());
    if (!rest.empty()) std::memcpy(slot + header.size(), rest.data(), rest.size());
    const uint32_t number = posted_ + 1;
    const bool signal = number % std::max(sends_ / 4, 1U) == 0 || number - completed_ == sends_;
    // Every datagram wakes a peer that is outside MPI, because its few receives would overflow.
    const int code =
        queue_.send_datagram({slot, static_cast<uint32_t>(header.size() + rest.size()),
                              slab_.local_keys()[adapter_.device.index]},
                             {to.handle_.get(), to.vector_, qpn, kQueueKey},
                             {request_id(true, number),
                              unsigned{IBV_SEND_SOLICITED} | (signal ? IBV_SEND_SIGNALED : 0)});
    if (code == 0) {
        posted_ = number;
        if (++next_slot_ == sends_) next_slot_ = 0;
    } else if ((code == -1 ? errno : std::abs(code)) == EACCES) {
        context_.verbs_are_forbidden = true;
    } else if (std::abs(code) != ENOMEM) {
        restart();
    }
}

// On RoCE, making an address handle can wait a second for ARP.
void DatagramPort::resolve(Destination& destination) {
    const Timeouts& timeouts = context_.timeouts;
    const Duration pause = doubled(timeouts.ping / 8, destination.failures_, timeouts.attempt);
    if (destination.resolving_ ||
        !port_.gid_index(destination.path.local_gid, destination.path.kind) ||
        (destination.failures_ != 0 && Clock::now() - destination.failed_at_ < pause))
        return;
    destination.resolving_ = true;
    const ibv_ah_attr vector = address_vector(port_, destination.path, context_.config.queue_pair);
    context_.control.offload(
        {CallQueue::Kind::kAddresses, port_.index},
        [this, &destination, vector, epoch = address_epoch_] {
            DataLock::forbid("ibv_create_ah");
            ibv_ah_attr attributes = vector;
            AddressHandle handle(
                shut_down_ ? nullptr : ibv_create_ah(adapter_.device.domain.get(), &attributes));
            const void* direct_form = adapter_.driver.vector_of(handle.get());
            const std::lock_guard hold(context_.lock);
            destination.resolving_ = false;
            if (epoch == address_epoch_) return on_resolved(destination, handle, direct_form);
            drop_waiting(destination);
        });
}

void DatagramPort::on_resolved(Destination& destination, AddressHandle& handle,
                               const void* vector) {
    if (!handle) {
        destination.failures_ += destination.failures_ < UINT8_MAX;
        destination.failed_at_ = Clock::now();
        return drop_waiting(destination);
    }
    destination.handle_ = std::move(handle);
    destination.vector_ = vector;
    destination.failures_ = 0;
    if (!destination.waiting_.empty()) join_backlog(destination);
    send_backlog();
}

// The completion that frees a slot raises no event, so the service thread must poll for it.
void DatagramPort::join_backlog(Destination& destination) {
    backlog_.push_back(&destination);
    context_.work.rouse();
}

void DatagramPort::send_backlog() {
    while (running_ && !backlog_.empty() && !full()) {
        Destination& to = *backlog_.front();
        backlog_.pop_front();
        Buffer* datagram = to.waiting_.pop();
        if (--to.waiting_count_ != 0) backlog_.push_back(&to);
        post(to, datagram->request, {datagram->data, datagram->size}, {});
        release(datagram);
    }
}

void DatagramPort::drop_waiting(Destination& destination) {
    while (Buffer* datagram = destination.waiting_.pop()) release(datagram);
    destination.waiting_count_ = 0;
}

std::optional<DatagramPort::Received> DatagramPort::on_completion(const ibv_wc& completion) {
    const uint32_t number = completion.wr_id >> 32;
    if ((completion.wr_id >> 8 & kEpochs) != epoch_ || !running_) return std::nullopt;
    if (completion.status != IBV_WC_SUCCESS) {
        restart();
    } else if (completion.wr_id & kIsSend) {
        completed_ = number;
        send_backlog();
    } else {
        lent_[number] = true;
        const size_t size = std::clamp<size_t>(completion.byte_len, sizeof(ibv_grh), stride_);
        return Received{ByteView(slot_address(sends_ + number), size).subspan(sizeof(ibv_grh)),
                        completion.src_qp, number};
    }
    return std::nullopt;
}

void DatagramPort::repost(uint32_t slot) {
    lent_[slot] = false;
    if (!running_) return;
    const Segment room{slot_address(sends_ + slot), stride_,
                       slab_.local_keys()[adapter_.device.index]};
    if (queues_.receives().post({request_id(false, slot), room}) != 0) running_ = false;
}

}  // namespace openib
