#include "opal/mca/common/openib/patches/launcher_events.h"

#if OMPI_MAJOR_VERSION == 5

#include <array>
#include <mutex>
#include <span>

namespace openib::patches {
namespace {

constexpr pmix_status_t kEventCode = PMIX_EXTERNAL_ERR_BASE - 0x1b1b;
const char* const kEventValue = "openib.value";
// Senders repeat what is lost.
constexpr size_t kMostValuesKept = 4096;

class EventInbox {
public:
    using Waiter = std::function<void(std::vector<Bytes>)>;

    void put(Bytes value) {
        std::unique_lock hold(mutex_);
        if (values_.size() < kMostValuesKept) values_.push_back(std::move(value));
        hand_over(hold);
    }

    void set_waiter(Waiter waiter) {
        std::unique_lock hold(mutex_);
        waiter_ = std::move(waiter);
        hand_over(hold);
    }

private:
    void hand_over(std::unique_lock<std::mutex>& hold) {
        if (!waiter_ || values_.empty()) return;
        const Waiter waiter = std::exchange(waiter_, {});
        std::vector<Bytes> values = std::exchange(values_, {});
        hold.unlock();
        waiter(std::move(values));
    }

    std::mutex mutex_;
    std::vector<Bytes> values_;
    Waiter waiter_;
};

// Never destroyed, because PMIx's thread may outlive exit().
EventInbox& event_inbox() {
    static auto* const inbox = new EventInbox;
    return *inbox;
}

void on_pmix_event(size_t /*handler*/, pmix_status_t /*code*/, const pmix_proc_t* /*source*/,
                   pmix_info_t* info, size_t count, pmix_info_t* /*results*/, size_t /*number*/,
                   pmix_event_notification_cbfunc_fn_t done, void* context) {
    for (const pmix_info_t& item : std::span(info, count)) {
        if (!PMIX_CHECK_KEY(&item, kEventValue) || item.value.type != PMIX_BYTE_OBJECT) continue;
        const auto* first = reinterpret_cast<const std::byte*>(item.value.data.bo.bytes);
        event_inbox().put({first, first + item.value.data.bo.size});
    }
    if (done) done(PMIX_EVENT_ACTION_COMPLETE, nullptr, 0, nullptr, nullptr, context);
}

// PMIx reads it until it calls back.
struct OutgoingEvent {
    OutgoingEvent(const pmix_proc_t& target, ByteView value) {
        const pmix_byte_object_t object{
            reinterpret_cast<char*>(const_cast<std::byte*>(value.data())), value.size()};
        const bool yes = true;
        PMIx_Info_load(&info[0], PMIX_EVENT_CUSTOM_RANGE, &target, PMIX_PROC);
        // Open MPI's default handler would end the job.
        PMIx_Info_load(&info[1], PMIX_EVENT_NON_DEFAULT, &yes, PMIX_BOOL);
        PMIx_Info_load(&info[2], PMIX_EVENT_DO_NOT_CACHE, &yes, PMIX_BOOL);
        PMIx_Info_load(&info[3], kEventValue, &object, PMIX_BYTE_OBJECT);
    }
    OutgoingEvent(const OutgoingEvent&) = delete;
    OutgoingEvent& operator=(const OutgoingEvent&) = delete;
    ~OutgoingEvent() {
        for (pmix_info_t& item : info) PMIX_INFO_DESTRUCT(&item);
    }

    std::array<pmix_info_t, 4> info{};
};

}  // namespace

void receive_events() {
    pmix_status_t code = kEventCode;
    PMIx_Register_event_handler(&code, 1, nullptr, 0, on_pmix_event, nullptr, nullptr);
}

void post_event(ProcessName to, ByteView value) {
    const std::optional<pmix_proc_t> target = to_pmix_name(to);
    if (!target) return;
    auto* event = new OutgoingEvent(*target, value);
    const auto on_sent = [](pmix_status_t /*status*/, void* sent) {
        delete static_cast<OutgoingEvent*>(sent);
    };
    if (PMIx_Notify_event(kEventCode, &opal_process_info.myprocid, PMIX_RANGE_CUSTOM,
                          event->info.data(), event->info.size(), on_sent, event) != PMIX_SUCCESS)
        delete event;
}

void await_events(std::function<void(std::vector<Bytes>)> arrived) {
    event_inbox().set_waiter(std::move(arrived));
}

}  // namespace openib::patches

#endif
