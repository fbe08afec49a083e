#include "ompi/mca/mtl/openib/shared_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <map>

#include "btl_openib/base/error.h"
#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

using match::Opcode;

// Starts each message, because a BTL tells neither the sender nor promises an order.
struct Prefix {
    uint16_t sender;  // its place among this host's ranks
    uint16_t sequence;
};

SharedMemory* in_use = nullptr;

}  // namespace

class SharedMemory::Neighbour final : public NamedEndpoint {
public:
    Neighbour(SharedMemory& host, ProcessName name, mca_btl_base_endpoint_t* endpoint)
        : NamedEndpoint(name, host.mtl_.protocol.initial_credit(),
                        host.btl_.module()->btl_eager_limit - sizeof(Prefix) -
                            sizeof(match::SynchronousHeader),
                        (host.btl_.module()->btl_max_send_size - sizeof(Prefix)) & ~size_t{63}),
          host_(host),
          btl_(host.btl_.module()),
          endpoint_(endpoint),
          single_copy_(host.btl_.has_single_copy() &&
                       btl_->btl_registration_handle_size <= match::kMaxKeySize),
          may_read_(single_copy_) {}

    Sent send(Opcode opcode, ByteView header, const match::Payload* payload, size_t size,
              Completion* local_completion) override {
        std::byte* const start = host_.staging_.data();
        const Prefix prefix{host_.own_place_, next_sent_++};
        std::memcpy(start, &prefix, sizeof prefix);
        copy_short(start + sizeof prefix, header.data(), header.size());
        std::byte* end = start + sizeof prefix + header.size();
        if (payload) end += payload->take(end, size);
        if (backlog_.empty() && post(opcode, {start, end})) [[likely]]
            return Sent::kDone;
        backlog_.push_back({opcode, Bytes(start, end), local_completion});
        host_.has_backlog_.store(true, std::memory_order_relaxed);
        return local_completion ? Sent::kHeldBack : Sent::kDone;
    }

    bool try_send(const match::Origin& origin, int32_t tag, ByteView data) override {
        if (!backlog_.empty()) return false;
        std::byte* const start = host_.staging_.data();
        const Prefix prefix{host_.own_place_, next_sent_};
        std::memcpy(start, &prefix, sizeof prefix);
        match::write_eager(start + sizeof prefix, origin, tag, data);
        const bool sent =
            post(Opcode::kEager, {start, sizeof prefix + match::eager_size(data.size())});
        next_sent_ += sent;
        return sent;
    }

    // Gives how many messages left.
    int retry(Queue<Completion>& completed) {
        int count = 0;
        for (; !backlog_.empty() && post(backlog_.front().opcode, backlog_.front().bytes);
             ++count) {
            if (backlog_.front().local_completion)
                completed.push(backlog_.front().local_completion);
            backlog_.pop_front();
        }
        if (!backlog_.empty()) host_.has_backlog_.store(true, std::memory_order_relaxed);
        return count;
    }

    // False if it is malformed.
    [[gnu::always_inline]] bool accept(uint16_t sequence, uint8_t opcode, ByteView bytes) {
        if (sequence != next_accepted_ || !early_.empty()) [[unlikely]] {
            return accept_out_of_order(sequence, opcode, bytes);
        }
        ++next_accepted_;
        return the_mtl().protocol.deliver(*this, opcode, bytes);
    }

    bool expose(const std::byte* bytes, size_t size, match::Key& key, void*& handle) override {
        if (!single_copy_ || size > btl_->btl_get_limit) return false;
        if (!btl_->btl_register_mem) return true;
        handle = btl_->btl_register_mem(btl_, endpoint_, const_cast<std::byte*>(bytes), size,
                                        MCA_BTL_REG_FLAG_REMOTE_READ);
        if (!handle) return false;
        key.size = btl_->btl_registration_handle_size;
        std::memcpy(key.bytes.data(), handle, key.size);
        return true;
    }

    void withdraw(void* handle) override {
        btl_->btl_deregister_mem(btl_, static_cast<mca_btl_base_registration_handle_t*>(handle));
    }

    // The kernel may forbid the copy, as it does in some containers; the data then comes in
    // messages.
    ReadStatus read(match::Read& read) override {
        if (read.into_gpu) return ReadStatus::kRefused;
        const size_t key_size = btl_->btl_register_mem ? btl_->btl_registration_handle_size : 0;
        if (!may_read_ || read.remote_key.size != key_size) return ReadStatus::kRefused;
        using Copy = patches::SharedMemoryBtl::Copy;
        const Copy copy = host_.btl_.copy(endpoint_, read.local, read.remote_address,
                                          read.remote_key.bytes.data(), read.size);
        if (copy == Copy::kUnfinished) {
            HostLog().report(
                "mtl-copy",
                "this Open MPI's shared-memory BTL copies in the background, which the "
                "MTL does not expect. Set mtl_openib_shared_memory to false.");
            Runtime::abort_job();
        }
        if (copy == Copy::kForbidden) may_read_ = false;
        return copy == Copy::kDone ? ReadStatus::kDone : ReadStatus::kRefused;
    }

    void end_read(match::Read& /*read*/) override {}

private:
    struct Waiting {
        Opcode opcode;
        Bytes bytes;
        Completion* local_completion;
    };

    // Unlike btl_send, this never leaves a message where only our own progress would move it.
    bool post(Opcode opcode, ByteView bytes) {
        return btl_->btl_sendi(btl_, endpoint_, nullptr, const_cast<std::byte*>(bytes.data()),
                               bytes.size(), 0, MCA_BTL_NO_ORDER, 0, static_cast<uint8_t>(opcode),
                               nullptr) == OPAL_SUCCESS;
    }

    [[gnu::noinline]] bool accept_out_of_order(uint16_t sequence, uint8_t opcode, ByteView bytes) {
        bool valid = early_.try_emplace(sequence, opcode, Bytes(bytes.begin(), bytes.end())).second;
        while (const auto next = early_.extract(next_accepted_)) {
            ++next_accepted_;
            valid = valid &&
                    the_mtl().protocol.deliver(*this, next.mapped().first, next.mapped().second);
        }
        return valid;
    }

    SharedMemory& host_;
    mca_btl_base_module_t* btl_;
    mca_btl_base_endpoint_t* endpoint_;
    const bool single_copy_;
    std::atomic<bool> may_read_;
    uint16_t next_sent_ = 0;
    uint16_t next_accepted_ = 0;
    std::list<Waiting> backlog_;
    std::map<uint16_t, std::pair<uint8_t, Bytes>> early_;
};

SharedMemory::SharedMemory(Mtl& mtl) : mtl_(mtl) {}

SharedMemory::~SharedMemory() { in_use = nullptr; }

void SharedMemory::open(std::span<ompi_proc_t*> processes) try {
    const ProcessName self = to_process_name(ompi_proc_local()->super.proc_name);
    for (const auto& [name, endpoint] : btl_.open(
             processes, match::kFirstOpcode, match::kLastOpcode, btl_receive_entry<on_message>)) {
        if (name == self) own_place_ = neighbours_.size();
        neighbours_.push_back(endpoint ? std::make_unique<Neighbour>(*this, name, endpoint)
                                       : nullptr);
    }
    if (neighbours_.empty()) return;
    staging_.resize(std::max(btl_.module()->btl_max_send_size, btl_.module()->btl_eager_limit));
    in_use = this;
} catch (const Error& error) {
    HostLog().report("mtl-shared-memory",
                     fmt::format("the MTL cannot use shared memory: {}. Ranks on this host talk "
                                 "through the adapter.",
                                 error.what()));
}

match::Endpoint* SharedMemory::endpoint_to(ProcessName process) const {
    const auto found = std::ranges::find_if(neighbours_, [&](const auto& neighbour) {
        return neighbour && neighbour->name == process;
    });
    return found == neighbours_.end() ? nullptr : found->get();
}

int SharedMemory::retry() {
    Queue<Completion> completed;
    int count = 0;
    {
        const auto guard = mtl_.protocol.guard();
        has_backlog_.store(false, std::memory_order_relaxed);
        for (const auto& neighbour : neighbours_)
            count += neighbour ? neighbour->retry(completed) : 0;
    }
    while (Completion* local_completion = completed.pop()) local_completion->run(*local_completion);
    return count;
}

void SharedMemory::on_message(uint8_t opcode, ByteView bytes) noexcept {
    if (!in_use) return;
    const auto& neighbours = in_use->neighbours_;
    const auto prefix = read_plain<Prefix>(bytes);
    if (!prefix || prefix->sender >= neighbours.size() || !neighbours[prefix->sender]) return;
    Neighbour& sender = *neighbours[prefix->sender];
    Mtl& mtl = the_mtl();
    {
        const auto guard = mtl.protocol.guard();
        if (!sender.accept(prefix->sequence, opcode, bytes.subspan(sizeof *prefix))) {
            mtl.refuse(sender.name);
        }
    }
    mtl.complete_finished();
}

}  // namespace openib::mtl
