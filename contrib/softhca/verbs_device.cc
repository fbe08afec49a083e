// Verbs that list, open and describe devices, and their asynchronous events.
#include <cstring>

#include "contrib/softhca/queue_pair.h"

// The header hides the exported function behind a macro of the same name.
#undef ibv_query_port

namespace softhca {
namespace {

Port port_of(ibv_context* handle, unsigned number) {
    Context& context = Context::of(handle);
    require(context.has_port(number));
    const std::lock_guard guard(context.mutex);
    return context.node().port(number);
}

Gid gid_of(ibv_context* handle, unsigned number, unsigned index) {
    const Port port = port_of(handle, number);
    require(std::cmp_less(index, port.attr.gid_tbl_len));
    const Gid gid = index < kMaxGids ? port.gids[index] : Gid{};
    require(!gid.query_fails, EIO);
    return gid;
}

int query_port(ibv_context* context, uint8_t number, ibv_port_attr* result, size_t size) {
    constexpr uint8_t kPolling = 2;
    constexpr uint8_t kLinkUp = 5;
    return zero_or_errno([&] {
        ibv_port_attr attr = port_of(context, number).attr;
        attr.phys_state = attr.state == IBV_PORT_DOWN ? kPolling : kLinkUp;
        std::memset(result, 0, size);
        std::memcpy(result, &attr, std::min(size, sizeof attr));
    });
}

// Null for the events of a port or a device, which nothing waits for.
std::pair<const void*, Unacknowledged*> subject_of(const ibv_async_event& event) {
    switch (event.event_type) {
        case IBV_EVENT_CQ_ERR:
            return {event.element.cq, &CompletionQueue::of(event.element.cq).unacknowledged};
        case IBV_EVENT_SRQ_LIMIT_REACHED:
            return {event.element.srq, &SharedReceiveQueue::of(event.element.srq).unacknowledged};
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
        case IBV_EVENT_QP_LAST_WQE_REACHED:
            return {event.element.qp, &QueuePair::of(event.element.qp).unacknowledged};
        default:
            return {};
    }
}

}  // namespace

void add_query_verbs(verbs_context& verbs) { verbs.query_port = query_port; }

void discard_events(Context& context, const void* object) {
    context.node().events->discard(context.bell(), [&](const ibv_async_event& event) {
        return subject_of(event).first == object;
    });
}

}  // namespace softhca

using namespace softhca;

extern "C" {

const char* ibv_get_sysfs_path() { return kSysfsPath; }

ibv_device** ibv_get_device_list(int* count) {
    if (count != nullptr) *count = 0;
    return object_or_null([&] {
        const std::lock_guard guard(process().mutex);
        const std::vector<Device*>& devices = process().current_devices();
        auto* list = new ibv_device* [devices.size() + 1] {};
        std::ranges::copy(devices, list);
        if (count != nullptr) *count = static_cast<int>(devices.size());
        return list;
    });
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

int ibv_get_device_index(ibv_device* device) { return static_cast<Device*>(device)->index; }

__be64 ibv_get_device_guid(ibv_device* device) {
    return static_cast<Device*>(device)->profile.attr.node_guid;
}

ibv_context* ibv_open_device(ibv_device* device) {
    return object_or_null([&] {
        const std::lock_guard guard(process().mutex);
        return process().open(*static_cast<Device*>(device), process().current_fabric()).handle();
    });
}

int ibv_close_device(ibv_context* context) {
    const std::lock_guard guard(process().mutex);
    // A forked child does not find its parent's contexts here, and leaves them alone.
    if (std::erase(process().contexts, &Context::of(context)) != 0) delete &Context::of(context);
    return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
    *device_attr = Context::of(context).limits();
    return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr) {
    return query_port(context, port_num, reinterpret_cast<ibv_port_attr*>(port_attr),
                      offsetof(ibv_port_attr, flags));
}

// Newer than the oldest headers that we build with. Its callers fall back on the speed code.
int ibv_query_port_speed(ibv_context* /*context*/, uint32_t /*port*/, uint64_t* /*speed*/) {
    return errno = EOPNOTSUPP;
}

int ibv_query_gid(ibv_context* context, uint8_t port_num, int index, ibv_gid* gid) {
    return zero_or_minus_one([&] { *gid = gid_of(context, port_num, index).value; });
}

// Private to rdma-core, whose ibv_devinfo uses it: 1 is RoCE v2, and 0 is anything else.
int ibv_query_gid_type(ibv_context* context, uint8_t port_num, unsigned index, int* type) {
    return zero_or_minus_one(
        [&] { *type = gid_of(context, port_num, index).type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0; });
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index,
                      ibv_gid_entry* entry, uint32_t flags, size_t entry_size) {
    return zero_or_errno([&] {
        require(flags == 0 && entry_size >= sizeof *entry);
        const Gid gid = gid_of(context, port_num, gid_index);
        require(!is_zero(gid.value), ENODATA);
        *entry = {gid.value, gid_index, port_num, gid.type, gid.ifindex};
    });
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t max_entries,
                             uint32_t flags, size_t entry_size) {
    if (flags != 0 || entry_size != sizeof *entries) return -EINVAL;
    size_t found = 0;
    for (unsigned port = 1; Context::of(context).has_port(port); ++port) {
        for (unsigned index = 0; index < kMaxGids; ++index) {
            ibv_gid_entry entry{};
            if (ibv_query_gid_ex(context, port, index, &entry, 0) != 0) continue;
            if (found == max_entries) return -EINVAL;
            entries[found++] = entry;
        }
    }
    return static_cast<ssize_t>(found);
}

int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
    return zero_or_minus_one([&] {
        count(Context::of(context).device_counters(), Counter::kPkeyQueries);
        const Port port = port_of(context, port_num);
        require(index >= 0 && index < port.attr.pkey_tbl_len);
        *pkey = htobe16(port.pkey(index));
    });
}

int ibv_get_pkey_index(ibv_context* context, uint8_t port_num, __be16 pkey) {
    __be16 found = 0;
    for (int index = 0; ibv_query_pkey(context, port_num, index, &found) == 0; ++index) {
        if (found == pkey) return index;
    }
    return -1;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
    Context& owner = Context::of(context);
    return zero_or_minus_one([&] {
        owner.node().events->take(owner.bell(), [&](const ibv_async_event& next) {
            *event = next;
            if (Unacknowledged* pending = subject_of(next).second) pending->add();
        });
    });
}

void ibv_ack_async_event(ibv_async_event* event) {
    if (Unacknowledged* pending = subject_of(*event).second) pending->acknowledge(1);
}

}  // extern "C"
