#include "ompi/mca/mtl/openib/shared_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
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

// Before kData's bytes. With the prefix and the BTL's header, it starts them on a cache line.
constexpr std::array<std::byte, 12> kPadding{};
constexpr size_t kDataOffset = sizeof(Prefix) + kPadding.size();
// With this many fragments unread, a message waits before its next one. More would only fall out of
// the cache, and touch more of /dev/shm.
constexpr unsigned kMostFragmentsOut = 8;
// Up to this, a second copy costs less than the ways around it.
constexpr size_t kLongestStaged = 1000;
// A poll of the BTL takes back no more fragments than this.
constexpr unsigned kReturnedInOnePoll = 31;

SharedMemory* in_use = nullptr;

}  // namespace

class SharedMemory::Neighbour final : public NamedEndpoint {
public:
    Neighbour(SharedMemory& host, ProcessName name, mca_btl_base_endpoint_t* endpoint)
        : NamedEndpoint(name, host.mtl_.protocol.initial_credit(),
                        host.btl_.module()->btl_eager_limit - sizeof(Prefix) -
                            sizeof(match::SynchronousHeader),
                        (host.btl_.module()->btl_max_send_size - kDataOffset) & ~size_t{63}),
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
        if (size > kLongestStaged && post_whole(opcode, {start, end}, *payload, size))
            return Sent::kDone;
        if (payload) end += payload->take(end, size);
        return post_or_keep(opcode, {start, end}, local_completion);
    }

    // Packs straight into shared memory.
    Sent send_data(const match::Payload& payload, size_t size, Completion& resume) override {
        mca_btl_base_descriptor_t* fragment = allocate_for_data(size);
        // Neighbours that compute may hold all the large fragments. Eager ones are kept apart.
        if (!fragment && size > eager_limit) fragment = allocate_for_data(size = eager_limit);
        if (!fragment) return send(Opcode::kData, kPadding, &payload, size, &resume);

        mca_btl_base_segment_t& segment = fragment->des_segments[0];
        auto* const start = static_cast<std::byte*>(segment.seg_addr.pval);
        const Prefix prefix{host_.own_place_, next_sent_++};
        std::memcpy(start, &prefix, sizeof prefix);
        segment.seg_len = kDataOffset + payload.take(start + kDataOffset, size);
        fragment->des_cbfunc = on_returned;
        fragment->des_cbdata = this;
        ++fragments_out_;
        if (btl_->btl_send(btl_, endpoint_, fragment, static_cast<uint8_t>(Opcode::kData)) < 0)
            return Sent::kLost;
        if (fragments_out_ < kMostFragmentsOut || payload.offset == payload.data.size)
            return Sent::kDone;
        on_return_ = &resume;
        return Sent::kHeldBack;
    }

    // A fragment may be queued in the BTL, where only the sender's progress moves it.
    bool delivers_data_unattended() const override { return false; }

    // Gives what has been waiting for that, or null.
    Completion* note_returned() {
        --fragments_out_;
        return std::exchange(on_return_, nullptr);
    }

    bool try_send(const match::Origin& origin, int32_t tag, ByteView data) override {
        if (!backlog_.empty()) return false;
        std::byte* const start = host_.staging_.data();
        const Prefix prefix{host_.own_place_, next_sent_};
        std::memcpy(start, &prefix, sizeof prefix);
        const ByteView staged = data.size() <= kLongestStaged ? data : ByteView();
        match::write_eager(start + sizeof prefix, origin, tag, staged);
        const bool sent =
            post(Opcode::kEager, {start, sizeof prefix + match::eager_size(staged.size())},
                 staged.size() == data.size() ? nullptr : host_.convertor_of(data));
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

    // Null if the data should be staged.
    mca_btl_base_descriptor_t* allocate_for_data(size_t size) {
        constexpr uint32_t kFlags =
            MCA_BTL_DES_FLAGS_BTL_OWNERSHIP | MCA_BTL_DES_SEND_ALWAYS_CALLBACK;
        if (size <= kLongestStaged || !backlog_.empty()) return nullptr;
        return btl_->btl_alloc(btl_, endpoint_, MCA_BTL_NO_ORDER, kDataOffset + size, kFlags);
    }

    // Unlike btl_send, this never leaves a message where only our own progress would move it.
    [[gnu::always_inline]] bool post(Opcode opcode, ByteView bytes,
                                     opal_convertor_t* more = nullptr) {
        if (++host_.posted_ == kReturnedInOnePoll) [[unlikely]]
            host_.has_backlog_.store(true, std::memory_order_relaxed);
        return btl_->btl_sendi(btl_, endpoint_, more, const_cast<std::byte*>(bytes.data()),
                               bytes.size(), more ? more->local_size : 0, MCA_BTL_NO_ORDER, 0,
                               static_cast<uint8_t>(opcode), nullptr) == OPAL_SUCCESS;
    }

    // Has the BTL pack a whole message straight into shared memory. It would not notice that a
    // packer stops short of a part's end. False, with nothing taken, if the data should be staged.
    bool post_whole(Opcode opcode, ByteView header, const match::Payload& payload, size_t size) {
        const match::Data& data = payload.data;
        if (size != data.size || data.is_on_gpu() || !backlog_.empty()) return false;
        opal_convertor_t* convertor = data.layout ? static_cast<opal_convertor_t*>(data.layout)
                                                  : host_.convertor_of({data.bytes, size});
        if (post(opcode, header, convertor)) {
            payload.offset = size;
            return true;
        }
        size_t start = 0;
        if (data.layout) opal_convertor_set_position(convertor, &start);
        return false;
    }

    Sent post_or_keep(Opcode opcode, ByteView bytes, Completion* local_completion) {
        if (backlog_.empty() && post(opcode, bytes)) [[likely]]
            return Sent::kDone;
        backlog_.push_back({opcode, Bytes(bytes.begin(), bytes.end()), local_completion});
        host_.has_backlog_.store(true, std::memory_order_relaxed);
        return local_completion ? Sent::kHeldBack : Sent::kDone;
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
    unsigned fragments_out_ = 0;
    Completion* on_return_ = nullptr;
    std::list<Waiting> backlog_;
    std::map<uint16_t, std::pair<uint8_t, Bytes>> early_;
};

SharedMemory::SharedMemory(Mtl& mtl) : mtl_(mtl) {}

SharedMemory::~SharedMemory() { in_use = nullptr; }

// Contiguous bytes need only these fields, which is much cheaper than preparing it anew.
opal_convertor_t* SharedMemory::convertor_of(ByteView bytes) {
    convertor_->pBaseBuf = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
    convertor_->count = convertor_->local_size = bytes.size();
    convertor_->bConverted = 0;
    convertor_->flags &= ~CONVERTOR_COMPLETED;
    return &*convertor_;
}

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
    opal_convertor_prepare_for_send(&convertor_.emplace(kConvertorAsksNoDevice),
                                    &ompi_mpi_byte.dt.super, staging_.size(), staging_.data());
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
    unsigned polls = 0;
    {
        const auto guard = mtl_.protocol.guard();
        has_backlog_.store(false, std::memory_order_relaxed);
        polls = std::exchange(posted_, 0) / kReturnedInOnePoll;
        for (const auto& neighbour : neighbours_)
            count += neighbour ? neighbour->retry(completed) : 0;
    }
    while (Completion* local_completion = completed.pop()) local_completion->run(*local_completion);
    // A process that sends in bursts and seldom polls would otherwise never catch up with the
    // fragments that come back. They would fill the BTL's segment, and leave no room for large
    // ones.
    for (; polls != 0; --polls) {
        const int events = btl_.poll();
        if (events == 0) break;
        count += events;
    }
    return count;
}

void SharedMemory::on_returned(mca_btl_base_module_t* /*module*/,
                               mca_btl_base_endpoint_t* /*endpoint*/,
                               mca_btl_base_descriptor_t* fragment, int /*status*/) noexcept {
    if (!in_use) return;
    Mtl& mtl = the_mtl();
    auto guard = mtl.protocol.guard();
    Completion* waiting = static_cast<Neighbour*>(fragment->des_cbdata)->note_returned();
    guard = {};
    if (!waiting) return;
    waiting->run(*waiting);
    mtl.complete_finished();
}

void SharedMemory::on_message(uint8_t opcode, ByteView bytes) noexcept {
    if (!in_use) return;
    const auto& neighbours = in_use->neighbours_;
    const auto prefix = read_plain<Prefix>(bytes);
    if (!prefix || prefix->sender >= neighbours.size() || !neighbours[prefix->sender]) return;
    Neighbour& sender = *neighbours[prefix->sender];
    const size_t offset =
        static_cast<Opcode>(opcode) == Opcode::kData ? kDataOffset : sizeof *prefix;
    Mtl& mtl = the_mtl();
    {
        const auto guard = mtl.protocol.guard();
        if (bytes.size() < offset ||
            !sender.accept(prefix->sequence, opcode, bytes.subspan(offset))) {
            mtl.refuse(sender.name);
        }
    }
    mtl.complete_finished();
}

}  // namespace openib::mtl
