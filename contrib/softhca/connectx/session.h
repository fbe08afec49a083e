// One open device file: what the kernel and the adapter hold for a context of libmlx5's. Each
// object pairs the provider's queues with the object of softhca's that does the work.
#pragma once

#include <map>

#include "contrib/softhca/connectx/event_file.h"
#include "contrib/softhca/connectx/send_ring.h"

namespace softhca::connectx {

// A charge for a queue's buffer. Unlike a bare Pin, it is made and dropped with no lock held.
class PinnedBuffer {
public:
    PinnedBuffer(Context& context, uint64_t bytes);
    ~PinnedBuffer();
    PinnedBuffer(const PinnedBuffer&) = delete;
    PinnedBuffer& operator=(const PinnedBuffer&) = delete;

private:
    Context& context_;
    Pin pin_;
};

struct Cq {
    ibv_cq* verbs;
    std::unique_ptr<PinnedBuffer> pin;
    CompletionRing ring;
    EventSource completion_events;
    EventSource events;
    bool overrun = false;
};

struct Srq {
    ibv_srq* verbs;
    std::unique_ptr<PinnedBuffer> pin;
    ReceiveRing ring;
    EventSource events;
    uint32_t limit = 0;
};

struct Qp {
    QueuePair* verbs;
    std::unique_ptr<PinnedBuffer> pin;
    std::optional<SendRing> sends;
    std::optional<ReceiveRing> receives;
    Srq* srq;
    EventSource events;
    uint32_t user_index;
    bool signals_all;
};

template <class Object>
using Table = std::map<uint32_t, Object>;

// Its tables are under the adapter's mutex. Verbs that may block are called without it.
class Session {
public:
    // libibverbs closes `descriptor`, a memfd in which the doorbell pages lie.
    Session(const Device& device, int descriptor);
    ~Session();
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;

    Context& context() { return *context_; }
    ibv_context* verbs() { return context_->handle(); }
    // The profile's, which are what programs are told.
    [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
    [[nodiscard]] bool belongs_to_caller() const;
    uint32_t new_handle() { return ++last_handle_; }
    // Gives the page's number.
    uint32_t add_doorbell_page();

    // The adapter's work. Each says whether there was any.
    bool fetch_receives();
    bool fetch_sends();
    bool report();
    // Stops a queue pair, and writes the entries of what it had completed.
    void stop(Qp& qp);

    std::optional<EventFile> async_file;
    std::map<int, std::unique_ptr<EventFile>> channels;
    Table<ibv_pd*> pds;
    Table<ibv_mr*> mrs;
    Table<ibv_ah*> ahs;
    Table<Cq> cqs;
    Table<Srq> srqs;
    Table<Qp> qps;  // by number

private:
    bool write_entries(Cq& cq);
    Entry entry_for(Qp& qp, const ibv_wc& wc);
    void pass_on(const ibv_async_event& event);

    Device device_;
    ibv_device_attr limits_;
    int descriptor_;
    pid_t pid_;
    Context* context_ = nullptr;
    std::atomic<uint32_t> last_handle_ = 0;
    uint32_t doorbell_pages_ = 0;
};

}  // namespace softhca::connectx
