#include "btl_openib/gpu/gpu_memory.h"

namespace openib::gpu {
namespace {

using Fallback = DirectMemory::Fallback;

// Half of the staging memory is lent to peers, and half serves our own transfers.
size_t chunk_size_of(const Config& config) {
    return std::max(config.staging_bytes / 2 / kPipelineDepth & ~(page_size() - 1), page_size());
}

void copy_within_process(Accelerator& accelerator, const Transfer& transfer) {
    auto* remote = reinterpret_cast<void*>(transfer.remote_address);
    const bool put = transfer.op == Transfer::Op::kPut;
    accelerator.copy(put ? remote : transfer.local, put ? transfer.local : remote, transfer.size);
}

}  // namespace

GpuMemory::GpuMemory(Engine& engine, Accelerator* accelerator, const Config& config,
                     Counters& counters, Log& log)
    : engine_(engine),
      accelerator_(accelerator),
      pipeline_(engine, accelerator, chunk_size_of(config), counters,
                [this](auto& part) { on_part(part); }) {
    if (accelerator) {
        direct_.emplace(engine, *accelerator, config, counters, log);
        lender_.emplace(engine, *accelerator, chunk_size_of(config), counters);
    }
    const auto deliver = [](void* self, Peer& peer, uint8_t /*tag*/, ByteView bytes) {
        static_cast<GpuMemory*>(self)->on_message(peer, bytes);
    };
    const auto lose = [](void* self, Peer& peer) {
        static_cast<GpuMemory*>(self)->on_peer_lost(peer);
    };
    engine.add_layer({kStagingTag, kStagingTag, this, deliver, lose});
}

GpuMemory::~GpuMemory() {
    engine_.remove_layer(kStagingTag);
    engine_.close();
}

Region* GpuMemory::register_memory(const void* address, size_t size, Rights rights,
                                   DeviceSet devices) {
    if (rights & kRemoteAtomic) return nullptr;
    if (rights & kRemoteWrite)
        return direct_->acquire(address, size, rights, devices, Fallback::kMessages);
    if (Region* direct = direct_->acquire(address, size, rights, devices, Fallback::kStaging))
        return direct;
    const std::lock_guard hold(mutex_);
    return rights & kRemoteRead ? lender_->expose(address, size) : &unregistered_;
}

Region* GpuMemory::register_unstaged(const void* address, size_t size, Rights rights) {
    if (!holds(address)) return engine_.register_memory(address, size, rights);
    if (rights & kRemoteAtomic) return nullptr;
    return direct_->acquire(address, size, rights, kAllDevices, Fallback::kMessages);
}

void GpuMemory::deregister_memory(Region* region) {
    if (!region->remote.on_gpu) return engine_.deregister_memory(region);
    if (region->local_keys) return direct_->release(region);
    const std::lock_guard hold(mutex_);
    if (region->remote.staging_ticket != 0) lender_->withdraw(*region);
}

void GpuMemory::start(Peer& peer, Transfer& transfer) {
    const Region* region = transfer.region;
    const bool on_gpu = region ? region->remote.on_gpu : holds(transfer.local);
    const bool stages_here = on_gpu && (!region || !region->local_keys);
    const bool engine_can = peer.is_self ? !on_gpu && !transfer.key.on_gpu
                                         : !stages_here && transfer.key.staging_ticket == 0;
    if (engine_can || transfer.size == 0) return engine_.start(peer, transfer);

    if (peer.is_self) copy_within_process(*accelerator_, transfer);
    const std::lock_guard hold(mutex_);
    if (peer.is_self) {
        transfer.failed = false;
        pipeline_.finished.push(&transfer);
    } else {
        pipeline_.start(peer, transfer, stages_here);
    }
    busy_.store(true, std::memory_order_relaxed);
}

void GpuMemory::on_message(Peer& peer, ByteView bytes) {
    const auto message = read_plain<Message>(bytes);
    if (!message) return;
    Lock hold(mutex_);
    if (message->kind == Message::Kind::kGrant) {
        pipeline_.on_grant(peer, message->number, message->grant);
    } else if (lender_ && message->kind == Message::Kind::kRequest) {
        lender_->on_request(peer, message->number, message->request);
    } else if (lender_ && message->kind == Message::Kind::kReturn) {
        lender_->on_return(peer, message->number);
    }
    advance(std::move(hold));
}

void GpuMemory::on_peer_lost(const Peer& peer) {
    Lock hold(mutex_);
    pipeline_.on_peer_lost(peer);
    if (lender_) lender_->on_peer_lost(peer);
    advance(std::move(hold));
}

void GpuMemory::on_part(Pipeline::StagedPart& part) {
    Lock hold(mutex_);
    pipeline_.on_transferred(part);
    advance(std::move(hold));
}

int GpuMemory::advance(Lock hold) {
    int events = pipeline_.advance() + (lender_ ? lender_->advance() : 0);
    busy_.store(pipeline_.busy() || (lender_ && lender_->busy()), std::memory_order_relaxed);
    Queue<Completion> finished = std::exchange(pipeline_.finished, {});
    hold.unlock();
    for (; Completion* transfer = finished.pop(); ++events) transfer->run(*transfer);
    return events;
}

}  // namespace openib::gpu
