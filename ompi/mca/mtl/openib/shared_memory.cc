#include "ompi/mca/mtl/openib/shared_memory.h"

#include <algorithm>
#include <list>

#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::mtl {
namespace {

using match::Kind;

// Starts each message, because a BTL tells neither the sender nor promises an order.
struct Prefix {
    uint16_t sender;  // its place among this host's ranks
    uint16_t sequence;
};

SharedMemory* in_use = nullptr;

mca_btl_base_module_t* find_btl() {
    opal_list_t* list = &mca_btl_base_modules_initialized;
    for (auto* item = opal_list_get_first(list); item != opal_list_get_end(list);
         item = opal_list_get_next(item)) {
        auto* selected = reinterpret_cast<mca_btl_base_selected_module_t*>(item);
        if (selected->btl_component->btl_version.mca_component_name == kSharedMemoryBtl) {
            return selected->btl_module;
        }
    }
    return nullptr;
}

mca_btl_base_endpoint_t* endpoint_of(const ompi_proc_t* process, mca_btl_base_module_t* btl) {
    auto* all =
        static_cast<mca_bml_base_endpoint_t*>(process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_BML]);
    const mca_bml_base_btl_t* found =
        all ? mca_bml_base_btl_array_find(&all->btl_send, btl) : nullptr;
    return found ? found->btl_endpoint : nullptr;
}

// Without a way to copy between processes, the BTL has no get or makes one of sends.
bool copies_directly(const mca_btl_base_module_t& btl) {
    return (btl.btl_flags & MCA_BTL_FLAGS_GET) && btl.btl_get &&
           btl.btl_get_limit > btl.btl_max_send_size &&
           btl.btl_registration_handle_size <= match::kMaxKeySize;
}

}  // namespace

class SharedMemory::Neighbour final : public match::Route {
public:
    Neighbour(SharedMemory& host, ProcessName name, mca_btl_base_endpoint_t* endpoint)
        : Route(host.mtl_.protocol,
                host.btl_->btl_eager_limit - sizeof(Prefix) - sizeof(match::SynchronousHeader),
                (host.btl_->btl_max_send_size - sizeof(Prefix)) & ~size_t{63}),
          name(name),
          host_(host),
          btl_(host.btl_),
          endpoint_(endpoint),
          may_read_(copies_directly(*btl_)) {}

    Sent send(Kind kind, ByteView header, const match::Source* source, size_t size,
              Completion* departure) override {
        std::byte* const start = host_.staging_.data();
        const Prefix prefix{host_.own_place_, next_sent_++};
        std::memcpy(start, &prefix, sizeof prefix);
        copy_short(start + sizeof prefix, header.data(), header.size());
        std::byte* end = start + sizeof prefix + header.size();
        if (source) end += source->take(end, size);
        if (backlog_.empty() && post(kind, {start, end})) [[likely]]
            return Sent::kDone;
        backlog_.push_back({kind, Bytes(start, end), departure});
        host_.has_backlog_.store(true, std::memory_order_relaxed);
        return departure ? Sent::kHeldBack : Sent::kDone;
    }

    bool try_send(const match::Envelope& envelope, ByteView data) override {
        constexpr size_t kHeaders = sizeof(Prefix) + sizeof envelope;
        if (!backlog_.empty()) return false;
        std::byte* const start = host_.staging_.data();
        const Prefix prefix{host_.own_place_, next_sent_};
        std::memcpy(start, &prefix, sizeof prefix);
        std::memcpy(start + sizeof prefix, &envelope, sizeof envelope);
        copy_short(start + kHeaders, data.data(), data.size());
        const bool sent = post(Kind::kEager, {start, kHeaders + data.size()});
        next_sent_ += sent;
        return sent;
    }

    // Gives how many messages left.
    int retry(Queue<Completion>& departed) {
        int count = 0;
        for (; !backlog_.empty() && post(backlog_.front().kind, backlog_.front().bytes); ++count) {
            if (backlog_.front().departure) departed.push(backlog_.front().departure);
            backlog_.pop_front();
        }
        if (!backlog_.empty()) host_.has_backlog_.store(true, std::memory_order_relaxed);
        return count;
    }

    // False if it is malformed.
    [[gnu::always_inline]] bool accept(uint16_t sequence, uint8_t kind, ByteView bytes) {
        if (sequence != next_accepted_ || !early_.empty()) [[unlikely]] {
            return accept_out_of_order(sequence, kind, bytes);
        }
        ++next_accepted_;
        return the_mtl().protocol.deliver(*this, kind, bytes);
    }

    bool expose(const std::byte* bytes, size_t size, match::Key& key, void*& handle) override {
        if (!copies_directly(*btl_) || size > btl_->btl_get_limit) return false;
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

    // This BTL copies before it returns, and needs no local registration. The kernel may forbid
    // the copy, as it does in some containers; the data then comes in messages.
    Reading read(match::Read& read) override {
        const size_t key_size = btl_->btl_register_mem ? btl_->btl_registration_handle_size : 0;
        if (!may_read_ || read.remote_key.size != key_size) return Reading::kRefused;
        const auto nothing = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*, void*,
                                mca_btl_base_registration_handle_t*, void*, void*, int) {};
        auto* key = reinterpret_cast<mca_btl_base_registration_handle_t*>(&read.remote_key.bytes);
        may_read_ = btl_->btl_get(btl_, endpoint_, read.local, read.remote_address, nullptr, key,
                                  read.size, 0, MCA_BTL_NO_ORDER, nothing, nullptr, nullptr) >= 0;
        return may_read_ ? Reading::kDone : Reading::kRefused;
    }

    void end_read(match::Read& /*read*/) override {}

    const ProcessName name;

private:
    struct Waiting {
        Kind kind;
        Bytes bytes;
        Completion* departure;
    };

    // Unlike btl_send, this never leaves a message where only our own progress would move it.
    bool post(Kind kind, ByteView bytes) {
        return btl_->btl_sendi(btl_, endpoint_, nullptr, const_cast<std::byte*>(bytes.data()),
                               bytes.size(), 0, MCA_BTL_NO_ORDER, 0, static_cast<uint8_t>(kind),
                               nullptr) == OPAL_SUCCESS;
    }

    [[gnu::noinline]] bool accept_out_of_order(uint16_t sequence, uint8_t kind, ByteView bytes) {
        bool valid = early_.try_emplace(sequence, kind, Bytes(bytes.begin(), bytes.end())).second;
        while (const auto next = early_.extract(next_accepted_)) {
            ++next_accepted_;
            valid = valid && protocol.deliver(*this, next.mapped().first, next.mapped().second);
        }
        return valid;
    }

    SharedMemory& host_;
    mca_btl_base_module_t* btl_;
    mca_btl_base_endpoint_t* endpoint_;
    bool may_read_;
    uint16_t next_sent_ = 0;
    uint16_t next_accepted_ = 0;
    std::list<Waiting> backlog_;
    std::map<uint16_t, std::pair<uint8_t, Bytes>> early_;
};

SharedMemory::SharedMemory(Mtl& mtl) : mtl_(mtl) {}

SharedMemory::~SharedMemory() { in_use = nullptr; }

// The BTL numbers its endpoints in the order that it is given them, so they are all added at once,
// through the BML, where windows will find them too.
void SharedMemory::open(std::span<ompi_proc_t*> processes) {
    btl_ = find_btl();
    if (!btl_) return;
    const ompi_proc_t* self = ompi_proc_local();
    std::ranges::copy_if(processes, std::back_inserter(added_), [&](const ompi_proc_t* process) {
        return process->super.proc_name.jobid == self->super.proc_name.jobid &&
               (process == self || OPAL_PROC_ON_LOCAL_NODE(process->super.proc_flags));
    });
    std::ranges::sort(added_, {}, [](const ompi_proc_t* one) { return one->super.proc_name.vpid; });

    opal_bitmap_t reachable;
    OBJ_CONSTRUCT(&reachable, opal_bitmap_t);
    opal_bitmap_init(&reachable, static_cast<int>(added_.size()));
    mca_bml.bml_add_procs(added_.size(), added_.data(), &reachable);
    OBJ_DESTRUCT(&reachable);

    for (const ompi_proc_t* process : added_) {
        if (process == self) own_place_ = neighbours_.size();
        auto& neighbour = neighbours_.emplace_back();
        if (auto* endpoint = endpoint_of(process, btl_)) {
            const ProcessName name = to_process_name(process->super.proc_name);
            neighbour = std::make_unique<Neighbour>(*this, name, endpoint);
        }
    }
    staging_.resize(std::max(btl_->btl_max_send_size, btl_->btl_eager_limit));
    in_use = this;
    for (uint8_t kind = match::kFirstKind; kind <= match::kLastKind; ++kind) {
        mca_bml.bml_register(kind, btl_receive_entry<on_message>, nullptr);
    }
}

void SharedMemory::close(std::span<ompi_proc_t*> processes) {
    for (ompi_proc_t* process : processes) {
        if (std::erase(added_, process) != 0) mca_bml.bml_del_procs(1, &process);
    }
}

match::Route* SharedMemory::route_to(ProcessName process) const {
    const auto found = std::ranges::find_if(neighbours_, [&](const auto& neighbour) {
        return neighbour && neighbour->name == process;
    });
    return found == neighbours_.end() ? nullptr : found->get();
}

int SharedMemory::retry() {
    Queue<Completion> departed;
    int count = 0;
    {
        const auto guard = mtl_.protocol.guard();
        has_backlog_.store(false, std::memory_order_relaxed);
        for (const auto& neighbour : neighbours_)
            count += neighbour ? neighbour->retry(departed) : 0;
    }
    while (Completion* departure = departed.pop()) departure->run(*departure);
    return count;
}

void SharedMemory::on_message(uint8_t kind, ByteView bytes) noexcept {
    if (!in_use) return;
    const auto& neighbours = in_use->neighbours_;
    const auto prefix = read_plain<Prefix>(bytes);
    if (!prefix || prefix->sender >= neighbours.size() || !neighbours[prefix->sender]) return;
    Neighbour& sender = *neighbours[prefix->sender];
    Mtl& mtl = the_mtl();
    {
        const auto guard = mtl.protocol.guard();
        if (!sender.accept(prefix->sequence, kind, bytes.subspan(sizeof *prefix))) {
            mtl.refuse(sender.name);
        }
    }
    mtl.complete_finished();
}

}  // namespace openib::mtl
